from contextlib import closing

import pytest

from taskyard.model.spec import JobSpec
from taskyard.store import commands, loading, saving
from taskyard.store.sqlite import SqliteStore
from tests.core.faults.world import World
from tests.core.memory_store import MemoryStore


@pytest.mark.parametrize("first", range(1, 201, 20))
def test_the_promises_hold_under_faults(first):
    for seed in range(first, first + 20):
        print(f"replay with: python -m tests.core.faults {seed}")
        World(seed).run()


def test_a_seed_replays_exactly():
    assert World(7).run() == World(7).run() != World(8).run()


class Mirrored(MemoryStore):
    def __init__(self, real):
        super().__init__()
        self.real = real

    def commit(self, changes):
        command = commands.encode(JobSpec(command=["true"]))
        new_jobs = [
            saving.NewJob(
                id=job.id, user="", name="", queue="", command=command, key=None, fingerprint=None, request=None
            )
            for job in changes.jobs
            if job.id not in self.plans
        ]
        saving.commit(self.real, saving.Batch(changes, new_jobs), 0.0)
        super().commit(changes)
        with self.real.reading() as db:
            assert loading.snapshot(db) == self.snapshot()


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_real_store_gives_back_what_the_simulated_one_does(tmp_path, seed):
    with closing(SqliteStore(tmp_path / "store")) as real:
        World(seed, Mirrored(real)).run()
