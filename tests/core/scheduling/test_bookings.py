"""Bookings of machines and GPUs, on the pure core."""

import pytest

from taskyard.core.lifecycle import calendar
from taskyard.core.scheduler import events
from taskyard.model.access import Caller, Role
from taskyard.model.command.service import ServiceSpec
from taskyard.model.errors import BadInput, Forbidden, NotFound, TaskyardError
from taskyard.model.messages import wire
from taskyard.model.states import Cause
from taskyard.model.timing.calendar import NewBooking
from taskyard.model.timing.periods import parse_period
from tests.core import calling
from tests.core.invariants import all_allocations

EPOCH = 1_800_000_000.0
HOUR = 3600


def book(desk, start, until, machine="box", **more):
    request = NewBooking(machine=machine, start=start, until=until, **more)
    return desk.handle(events.Book(request, parse_period(start, until, EPOCH + desk.now), "root", EPOCH + desk.now))


def gpus_of(desk, job):
    return {gpu for each in all_allocations(desk.cluster) if each.job.id == job for gpu in each.gpu_ids}


def test_only_work_that_ends_in_time_starts_before_a_booking(desk):
    desk.add_worker("ann@box", cpus=4, host="box", capacity="box")
    desk.add_worker("bob@box", cpus=4, host="box", capacity="box")
    book(desk, "2h", "4h", machine="bob@box", user="ann", reason="deadline")
    endless, long = desk.submit(user="bob"), desk.submit(user="bob", time="3h")
    short, own = desk.submit(user="bob", time="1h"), desk.submit(user="ann")
    assert desk.running() == {short, own}
    (reason,) = desk.why(endless).reasons
    assert reason.code == "booked"
    assert reason.message == "it has no time limit, and box is booked for ann in 2h, for 2h (deadline)"
    assert f"taskyard update {endless} --time" in reason.remedy
    desk.finish_all()
    desk.pass_time(2 * HOUR + 1)
    late = desk.submit(user="bob", time="1s")
    assert (desk.running(), desk.codes(late)) == (set(), {"booked"})
    assert [desk.scheduler.workers.view("bob@box", user).blocked for user in ("ann", "bob")] == [None, "booked"]
    desk.pass_time(2 * HOUR)
    assert desk.running() == {endless, long, late}
    assert desk.scheduler.calendar.bookings() == desk.store.calendar.bookings == []


def test_a_task_with_no_limit_starts_until_the_lead_and_is_never_stopped(desk):
    desk.add_worker("box", cpus=2)
    book(desk, "25h", "30h")
    early = desk.submit()
    desk.start()
    desk.pass_time(2 * HOUR)
    late = desk.submit()
    assert desk.running() == {early}
    desk.configure(booking_lead="1h")
    assert desk.running() == {early, late}
    assert book(desk, "1h", "2h").jobs_in_the_way == [early, late]
    desk.pass_time(25 * HOUR)
    assert not desk.take_sent(wire.Recall)


def test_a_booking_of_gpus_leaves_the_rest_of_the_machine(desk):
    desk.add_worker("box", cpus=8, gpus=4)
    book(desk, "now", "4h", user="ann", gpus=["0"])
    book(desk, "2h", "4h", gpus=["GPU-box-1"])
    own, pair = desk.submit(user="ann", gpus=1), desk.submit(user="bob", gpus=2)
    endless, short = desk.submit(user="bob", gpus=1), desk.submit(user="bob", gpus=1, time="1h")
    assert [gpus_of(desk, job) for job in (own, pair, endless, short)] == [{"0"}, {"2", "3"}, set(), {"1"}]
    desk.finish(own)
    assert desk.codes(endless) == {"booked"}
    assert desk.submit(user="bob") in desk.running()
    assert desk.scheduler.workers.view("box", "bob").gpus[0].unavailable == "booked for ann"


def test_preemption_goes_past_a_free_gpu_that_is_booked(desk):
    desk.add_worker("box", cpus=4, gpus=2)
    book(desk, "now", "4h", user="ann", gpus=["0"])
    spare = desk.submit(user="bob", gpus=1, preemptible=True)
    desk.start()
    job = desk.submit(user="cat", gpus=1)
    desk.finish(spare, cause=Cause.EVICTED)
    assert (gpus_of(desk, job), gpus_of(desk, spare)) == ({"1"}, set())


def test_a_reservation_does_not_count_on_what_is_booked(desk):
    desk.add_worker("box", cpus=8, gpus=3)
    book(desk, "now", "100h", user="ann", gpus=["0"])
    desk.submit(user="bob", gpus=1, time="1h")
    desk.start()
    big = desk.submit(user="bob", gpus=2, time="1h")
    passer, own = desk.submit(user="bob", gpus=1, time="5h"), desk.submit(user="ann", gpus=1)
    assert desk.scheduler.reasons.reservation() == (big, ["box"])
    assert (desk.codes(passer), gpus_of(desk, own)) == ({"reserved"}, {"0"})


def test_no_worker_is_reserved_for_a_task_that_could_not_end_before_its_booking(desk):
    desk.add_worker("box", cpus=2)
    book(desk, "3h", "4h")
    desk.submit(time="2h")
    desk.start()
    desk.submit(cpus=2, time="2h")
    assert desk.submit(time="2h30m") in desk.running()


def test_preemptible_tasks_run_until_it_begins_and_are_evicted_after_a_restart_too(desk):
    desk.add_worker("box", cpus=2)
    book(desk, "1m", "1h", user="ann")
    theirs, own = desk.submit(user="bob", preemptible=True), desk.submit(user="ann", preemptible=True)
    desk.start()
    keys = [key for _, key in desk.attempts()]
    for _ in range(2):
        desk.pass_time(61)
        (recall,) = desk.take_sent(wire.Recall)
        assert (recall.assignment, recall.cause) == (desk.attempts(theirs)[0][1][0], Cause.EVICTED)
        desk.restart()
        desk.handle(events.WallClock(EPOCH + desk.now))
        desk.rejoin("box", running=keys)
    desk.finish(theirs, cause=Cause.EVICTED)
    assert (desk.running(), desk.codes(theirs)) == ({own}, {"booked"})


def test_a_gang_leaves_a_booked_machine_out(desk):
    for name in ("box", "b", "c"):
        desk.add_worker(name)
    book(desk, "1h", "2h")
    wide, gang = desk.submit(nodes=3), desk.submit(nodes=2)
    assert (desk.slots(gang), desk.running()) == ({"b": 1, "c": 1}, {gang})
    assert "booked" in desk.codes(wide)


def test_a_service_moves_to_another_machine_as_a_booking_begins(desk):
    desk.add_worker("box")
    book(desk, "1m", "1h")
    job = desk.submit(name="web", service=ServiceSpec(replicas="1"))
    desk.start()
    desk.handle(events.ReplicasReady("box", [key for _, key in desk.attempts()]))
    desk.add_worker("other")
    assert desk.slots(job) == {"box": 1}
    desk.pass_time(61)
    desk.start()
    desk.handle(events.ReplicasReady("other", [key for _, key in desk.attempts(worker="other")]))
    desk.handle(events.ServiceLoad({}, {}))
    assert [stop.detail for stop in desk.take_sent(wire.Recall)] == ["a booking began"]
    assert desk.slots(job) == {"box": 1, "other": 1}


def test_calls_leave_a_replica_whose_gpu_is_soon_booked_and_the_replica_goes_when_that_begins(desk):
    desk.add_worker("box", cpus=4, gpus=2)
    context = calling.open_context(desk, keep="10h", gpus=1)
    calling.warm(desk, context)
    book(desk, "1h", "2h", gpus=sorted(gpus_of(desk, context)))
    assert calling.call(desk, context=context) in desk.running()
    assert gpus_of(desk, context) == {"0", "1"}
    desk.start()
    desk.pass_time(HOUR + 1)
    assert calling.obey(desk) == ["a booking began"]


def test_a_backlog_is_recalled_when_a_booking_comes_near(desk):
    desk.configure({"backlog.metric": "length"})
    desk.add_worker("box")
    job = desk.submit(10, time="1h")
    desk.start()
    assert desk.backlog(job)
    book(desk, "90m", "3h")
    desk.answer_recalls()
    assert (desk.backlog(job), desk.slots(job)) == (0, {"box": 1})


def test_a_user_cannot_extend_a_running_task_into_a_booking(desk):
    desk.add_worker("box")
    book(desk, "2h", "3h")
    job = desk.submit(time="1h")
    desk.start()
    desk.update(job, time="90m")
    with pytest.raises(TaskyardError, match="would not end in time"):
        desk.update(job, time="3h")
    desk.update(job, by_admin=True, time="3h")


def test_a_booking_follows_the_wall_clock_and_holds_until_that_is_known(desk):
    desk.add_worker("box")
    book(desk, "2h", "3h")
    desk.restart()
    desk.rejoin("box")
    job = desk.submit(time="1m")
    assert not desk.running()
    desk.handle(events.WallClock(EPOCH + 2.5 * HOUR))
    assert not desk.running()
    desk.handle(events.WallClock(EPOCH))
    assert desk.running() == {job}


def test_a_booking_past_the_limit_is_refused_until_another_ends(desk, monkeypatch):
    monkeypatch.setattr(calendar, "MAX_BOOKINGS", 2)
    desk.add_worker("box")
    book(desk, "1h", "2h")
    book(desk, "2h", "3h")
    with pytest.raises(TaskyardError, match="there are 2 bookings, which is the limit"):
        book(desk, "3h", "4h")
    desk.pass_time(2 * HOUR + 1)
    assert book(desk, "3h", "4h").booking.id == 3


def test_overlaps_bad_input_and_who_may_cancel(desk):
    desk.add_worker("box", gpus=2)
    first = book(desk, "1h", "2h", gpus=["0"], user="ann").booking.id
    book(desk, "1h", "2h", gpus=["1"])
    book(desk, "2h", "3h")
    for error, match, period, options in [
        (TaskyardError, "overlaps booking 1", ("now", "61m"), {}),
        (TaskyardError, "overlaps booking 3", ("150m", "4h"), {"gpus": ["1"]}),
        (BadInput, "Its GPUs are 0, 1", ("5h", "6h"), {"gpus": ["2"]}),
        (BadInput, "later than --from", ("5h", "4h"), {}),
        (BadInput, "--reason", ("5h", "6h"), {"reason": "a\x1b[2J"}),
        (NotFound, "no machine", ("5h", "6h"), {"machine": "other"}),
    ]:
        with pytest.raises(error, match=match):
            book(desk, *period, **options)
    with pytest.raises(Forbidden):
        desk.handle(events.CancelBooking(first, Caller(user="bob", role=Role.USER)))
    desk.handle(events.CancelBooking(first, Caller(user="ann", role=Role.USER)))
    desk.restart()
    assert book(desk, "1h", "2h", gpus=["0"]).booking.id == 4


def test_a_time_of_day_ends_a_booking_after_its_start():
    start, end = parse_period("tomorrow 22:00", "6:00", EPOCH)
    assert end - start == 8 * HOUR
