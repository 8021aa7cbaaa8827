import re

import pytest
from msgspec.structs import replace

from taskyard.core.scheduling import bulk
from taskyard.model.command.spec import JobSpec
from taskyard.store import commands, loading, saving
from tests.core.faults.__main__ import failure
from tests.core.faults.elastic import world_of
from tests.core.faults.world import World
from tests.core.memory_store import MemoryStore
from tests.store.places import new_place


@pytest.mark.parametrize("first", range(1, 121, 20))
def test_the_promises_hold_under_faults(first):
    for seed in range(first, first + 20):
        print(f"replay with: python -m tests.core.faults {seed}")
        world_of(seed).run()


def test_the_promises_hold_when_workers_are_filled_in_bulk(monkeypatch):
    counts, fill_worker = [], bulk.fill_worker
    monkeypatch.setattr(bulk, "LEAST_WORKERS", 1)
    monkeypatch.setattr(bulk, "fill_worker", lambda *arguments: counts.append(fill_worker(*arguments)) or counts[-1])
    for seed in range(1, 31):
        print(f"seed {seed}")
        world_of(seed).run()
    assert sum(counts) > 10


RARE_CASES = {
    "a new loan joins borrowed slots that have lost their lender": 2101,
    "a backlog of calls outlasts its replica": 4099,
    "a cancelled job leaves memory after an internal error, and is retried": 4548,
    "a call preempts while it could also enter a backlog": 7404,
    "a busy replica waits for a call, and other work waits for that replica": 7799,
    "a held task is released while its worker is silent": 7875,
    "a backfilled task puts off the reserved start": 8757,
    "calls are handed back after a sibling of their replica was recalled": 9336,
    "a gang reserves what the calls of a task in its way need": 1057,
    "a call waits for one that an aborted job never sent": 993,
    "a pool's only worker attaches and leaves while the pool pauses after a failure": 235,
    "a nested call cannot fit beside the idle replica of a context that may not grow": 323,
    "a backlog of calls and that of the task which submitted them recall each other": 718,
}


@pytest.mark.parametrize("case", RARE_CASES)
def test_the_promises_hold_in_a_rare_case(case):
    assert failure(RARE_CASES[case]) is None


@pytest.mark.parametrize(
    ("fault", "symptom", "first"),
    [
        ("strict-sharing", "KeyError", 61),
        ("evicted-ancestor", "is assigned for ever", 19),
        ("revived-call", "whose arguments are gone", 92),
        ("lost-timer", "pauses for ever", 590),
        ("endless-reservation", "reserved behind a task with no limit", 61),
        ("uncharged-loan", "on loan from nobody|given away twice", 3),
        ("early-call", "without the result of its argument", 13),
        ("forgotten-input", "sent without its link", 403),
        ("late-recall", "where --max-fails tasks had failed", 6),
    ],
)
def test_a_fault_is_found_when_its_fix_is_taken_out(fault, symptom, first):
    """The search begins at a seed that is known to find it, and goes on if a change to the core has moved that."""
    seed = next((seed for seed in range(first, first + 1000) if re.search(symptom, failure(seed, fault) or "")), None)
    assert seed, "no seed found it"
    print(f"replay with: python -m tests.core.faults {seed} --plant {fault}")
    assert failure(seed) is None


def test_a_seed_replays_exactly():
    assert World(7).run() == World(7).run() != World(8).run()
    assert world_of(10).run() == world_of(10).run()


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
            assert replace(loading.snapshot(db), waited_seconds={}) == self.snapshot()


@pytest.fixture
def store(request, tmp_path):
    with new_place(request, tmp_path) as place:
        yield place.open()


@pytest.mark.parametrize(
    ("store", "seed"), [*(("sqlite", seed) for seed in range(1, 6)), ("postgresql", 1)], indirect=["store"]
)
def test_the_real_store_gives_back_what_the_simulated_one_does(store, seed):
    world_of(seed, Mirrored(store)).run()
