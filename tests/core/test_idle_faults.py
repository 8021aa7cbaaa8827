"""The fault simulation really reaches the preemption of idle tasks."""

from tests.core.faults.elastic import world_of


def test_some_seed_takes_a_gpu_back():
    def reclaimed(seed):
        (world := world_of(seed)).run()
        return world.idle_gpus.reclaimed

    assert any(map(reclaimed, range(7, 500, 10)))
