"""`pack`: where a task strands least of the GPUs, for the requests that have been seen."""

from taskyard.core.policy import fragmentation


def has_seen(desk, **ask):
    """Before any worker is there, so that it is learnt at once."""
    desk.submit(64, hold=True, **ask)


def test_a_share_leaves_a_rest_that_the_usual_tasks_can_use(desk):
    has_seen(desk, gpus=0.5)
    for name, used in (("tight", 0.4), ("loose", 0.2)):
        desk.add_worker(name, cpus=16, gpus=1)
        desk.submit(gpus=used, on=[name])
    assert desk.slots(desk.submit(gpus=0.3)) == {"loose": 1}


def test_a_task_leaves_the_cpus_that_go_with_the_free_gpus(desk):
    has_seen(desk, gpus=1, cpus=4)
    desk.add_worker("a", cpus=8, gpus=2)
    desk.add_worker("b", cpus=16, gpus=2)
    assert desk.slots(desk.submit(gpus=1, cpus=8)) == {"b": 1}


def test_a_model_that_tasks_ask_for_is_kept_for_them(desk):
    has_seen(desk, gpus=1, labels={"model": "new"})
    desk.add_worker("a", cpus=8, gpus=1, labels={"model": "new"})
    desk.add_worker("b", cpus=8, gpus=2, labels={"model": "old"})
    assert desk.slots(desk.submit(gpus=1)) == {"b": 1}


def test_tasks_without_gpus_spread_by_load_until_that_would_strand_one(desk):
    has_seen(desk, gpus=1, cpus=6)
    desk.add_worker("gpu", cpus=8, gpus=1)
    desk.add_worker("plain", cpus=8)
    assert desk.slots(desk.submit(8)) == {"gpu": 2, "plain": 6}
    assert desk.slots(desk.submit(8)) == {"gpu": 6, "plain": 2}


def test_without_pack_they_spread_by_load_alone(desk):
    desk.configure(gpu_placement="least-load")
    has_seen(desk, gpus=1, cpus=6)
    desk.add_worker("gpu", cpus=8, gpus=1)
    desk.add_worker("plain", cpus=8)
    assert desk.slots(desk.submit(8)) == {"gpu": 4, "plain": 4}


def test_the_requests_survive_a_restart(desk):
    has_seen(desk, gpus=1, cpus=4)
    desk.pass_time(10)
    desk.restart()
    desk.add_worker("a", cpus=8, gpus=2)
    desk.add_worker("b", cpus=16, gpus=2)
    assert desk.slots(desk.submit(gpus=1, cpus=8)) == {"b": 1}


def test_old_requests_fade_and_only_so_many_are_kept(desk, monkeypatch):
    monkeypatch.setattr(fragmentation, "_WINDOW", 200)
    monkeypatch.setattr(fragmentation, "_MOST_REQUESTS", 5)
    for cpus in [*range(1, 20), *[32] * 10]:
        has_seen(desk, gpus=1, cpus=cpus)
    parts = desk.cluster.indexes.gpu_requests.mix.parts
    assert len(parts) == 5 and sum(part for request, part in parts.items() if request.cpus == 32_000) > 0.9
