"""The rules of services, with the test playing the workers and the router."""

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.access import Caller, Role
from taskyard.model.command.service import ServiceSpec
from taskyard.model.messages import wire
from taskyard.model.states import Cause

NAME, ANN = ("ann", "web"), Caller(user="ann", role=Role.USER)


def start(desk, replicas="1", keep="5m", **options):
    return desk.submit(name="web", service=ServiceSpec(replicas=replicas, keep=keep), **options)


def get_ready(desk):
    desk.start()
    for name in {worker for worker, _ in desk.attempts()}:
        desk.handle(events.ReplicasReady(name, [key for _, key in desk.attempts(worker=name)]))


def load(desk, demand=0, busy=()):
    desk.handle(events.ServiceLoad({NAME: demand}, dict.fromkeys(busy, True)))


def obey_stops(desk):
    """End the attempts that workers were told to stop, and return their positions."""
    stops = [(name, order) for name, order in desk.sent if isinstance(order, wire.Recall) and order.stop]
    desk.sent = []
    for name, stop in stops:
        desk.report(name, ended=[wire.Ended((stop.assignment, stop.spans[0][0]), stop.cause, 0.0, desk.now, 143)])
    return [stop.spans[0][0] for _, stop in stops]


def view(desk):
    (found,) = desk.scheduler.services.views(ANN)
    return found


def test_at_zero_it_frees_its_gpus_and_a_busy_replica_outlasts_the_load(desk):
    desk.add_worker("w", cpus=8, gpus=4)
    job = start(desk, "0-3", keep="1m", gpus=1)
    assert (desk.slots(), desk.state(job)) == ({}, "waiting")
    load(desk, 100)
    get_ready(desk)
    assert len(desk.cluster.ledger.gpu_use) == view(desk).ready == 3
    desk.pass_time(59)
    busy = desk.attempts()[1][1]
    load(desk, 0, [busy])
    assert obey_stops(desk) == []
    desk.pass_time(1000)
    load(desk, 0, [busy])
    assert (sorted(obey_stops(desk)), view(desk).ready) == ([0, 2], 0)
    load(desk)
    assert (obey_stops(desk), desk.cluster.ledger.gpu_use, view(desk).state) == ([1], {}, "idle")


def test_the_pause_before_a_restart_doubles_and_ends_with_a_steady_replica(desk):
    desk.add_worker("w")
    job = start(desk)
    for pause in (1, 2, 4):
        desk.finish(exit_code=1)
        desk.pass_time(pause - 0.1)
        assert (desk.slots(), view(desk).state, desk.codes(job)) == ({}, "restarting", {"back-off"})
        is_hopeless = desk.scheduler.services.route(NAME, ANN).failing_job == job
        assert is_hopeless == (pause == 4)
        desk.pass_time(0.2)
    get_ready(desk)
    desk.pass_time(61)
    assert view(desk).problem == ""
    desk.finish()
    desk.pass_time(1.1)
    assert desk.slots() == {"w": 1}


def test_no_reservation_waits_for_it(desk):
    desk.add_worker("w", cpus=2)
    start(desk)
    get_ready(desk)
    desk.submit(cpus=2)
    assert desk.submit() in desk.running()


def test_it_moves_off_a_drained_worker_once_its_successor_is_ready(desk):
    desk.add_worker("a")
    start(desk)
    get_ready(desk)
    desk.add_worker("b")
    desk.handle(events.SetDraining("a", True))
    desk.pass_time(30)
    load(desk)
    assert (obey_stops(desk), view(desk).ready, desk.slots()) == ([], 1, {"a": 1, "b": 1})
    get_ready(desk)
    load(desk)
    assert (obey_stops(desk), view(desk).ready, desk.slots()) == ([0], 1, {"b": 1})


def test_a_replacement_takes_the_place_of_the_old_one_under_a_cap_but_not_if_it_could_never_run(desk):
    desk.configure({"queues.default.max_gpus_per_user": 1})
    desk.add_worker("w", cpus=8, gpus=4)
    old = start(desk, gpus=1)
    get_ready(desk)
    for options, stopped in (({"gpus": 2}, []), ({"cpus": 64}, []), ({"gpus": 1, "cpus": 2}, [0])):
        new = start(desk, **options)
        desk.pass_time(2)
        load(desk)
        assert obey_stops(desk) == stopped
    get_ready(desk)
    assert (desk.running(), view(desk).state, desk.state(old)) == ({new}, "ready", "succeeded")


def test_no_job_cuts_in_between_a_replica_and_its_replacement(desk):
    desk.configure({"queues.default.max_gpus_per_user": 1})
    desk.add_worker("w", cpus=8, gpus=1)
    start(desk, gpus=1)
    get_ready(desk)
    desk.submit(gpus=1, user="bob", priority="high")
    new = start(desk, gpus=1)
    desk.pass_time(2)
    load(desk)
    assert (obey_stops(desk), desk.running()) == ([0], {new})


def test_a_replacement_that_is_to_begin_later_leaves_the_old_one_alone(desk):
    desk.add_worker("w")
    old = start(desk)
    get_ready(desk)
    start(desk, "0-1", begin_at=1e10)
    desk.pass_time(100)
    load(desk)
    assert (obey_stops(desk), desk.running()) == ([], {old})


def test_a_silent_workers_replica_is_replaced_and_a_restart_keeps_the_scale(desk):
    desk.configure(unreachable_after="10s")
    desk.add_worker("a", cpus=2)
    start(desk, "0-2")
    load(desk, 4)
    get_ready(desk)
    desk.restart()
    assert (view(desk).wanted, view(desk).ready, desk.slots()) == (2, 0, {"a": 2})
    desk.pass_time(11)
    desk.add_worker("b", cpus=2)
    assert desk.slots() == {"a": 2, "b": 2}


def test_cancelling_a_replica_replaces_it_and_cancelling_the_job_ends_the_service(desk):
    desk.add_worker("w")
    job = start(desk, max_fails=5)
    get_ready(desk)
    desk.handle(events.Cancel({job: [(0, 1)]}, api.Cancel()))
    desk.finish(cause=Cause.CANCELLED)
    assert desk.slots() == {"w": 1}
    desk.handle(events.Cancel({job: None}, api.Cancel()))
    desk.finish(cause=Cause.CANCELLED)
    assert (desk.cluster.jobs, desk.scheduler.services.views(ANN)) == ({}, [])


def test_max_fails_gives_a_service_up(desk):
    desk.add_worker("w")
    job = start(desk, max_fails=1)
    desk.finish(exit_code=1)
    desk.pass_time(0)
    assert (desk.state(job), desk.cluster.jobs) == ("failed", {})


def test_a_user_whom_a_replacement_adds_never_reaches_the_old_replicas(desk):
    desk.add_worker("w", cpus=8)
    bob, route = Caller(user="bob", role=Role.USER), desk.scheduler.services.route
    start(desk)
    get_ready(desk)
    private = route(NAME, ANN).replicas
    desk.submit(name="web", service=ServiceSpec(users=["bob"]))
    assert (len(private), route(NAME, ANN).replicas, route(NAME, bob).replicas) == (1, private, [])
    get_ready(desk)
    assert [] != route(NAME, bob).replicas == route(NAME, ANN).replicas != private


def test_an_update_of_running_replicas_advises_a_replacement(desk):
    desk.add_worker("w")
    job = start(desk)
    get_ready(desk)
    assert "start the service again" in str(desk.handle(events.Update({job: None}, api.Update(cpus=0.5))))
