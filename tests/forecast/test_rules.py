"""Forecasts on the pure core: what they say, and that the real core then does what they said."""

from math import inf
from random import Random

import pytest

from taskyard.core.lifecycle import pausing
from taskyard.core.scheduler import events
from taskyard.forecast import making, reading
from taskyard.forecast.copies import CopyFailed, on_copy
from taskyard.model.command.service import ServiceSpec
from taskyard.model.errors import BadInput
from taskyard.model.forecasts import Goal
from taskyard.model.reporting.waiting_forecasts import sentences
from taskyard.model.states import Cause
from taskyard.model.timing.calendar import NewBooking
from tests.core.desk import Desk

WALL = 1_000_000.0
HOUR = 3600


@pytest.fixture
def desk():
    return Desk()


def predict(desk, work=10_000):
    return making.predict(desk.scheduler, WALL, Goal(), making.Budget(work))


def book(desk, machine, from_hours, until_hours):
    desk.handle(events.WallClock(WALL))
    period = WALL + from_hours * HOUR, WALL + until_hours * HOUR
    desk.handle(events.Book(NewBooking(machine=machine, until=""), period, "root", WALL))


def waits(desk, *jobs):
    prediction = predict(desk)
    starts = (reading.times_of(prediction, job).expected_start for job in jobs)
    return [start and pytest.approx(start - WALL) for start in starts]


def sooner(desk, job):
    start = reading.times_of(predict(desk), job).expected_start
    found = making.sooner(desk.scheduler, WALL, job, start and start - WALL, making.Budget(1000), inf)
    return {each.option: (each.value, each.expected_start - WALL) for each in found}


def test_each_waiting_job_has_its_own_place_start_and_range(desk):
    desk.add_worker("a")
    first, *rest = [desk.submit(time="1h") for _ in range(6)]
    desk.start()
    desk.pass_time(600)
    prediction = predict(desk)
    found = [reading.forecast_of(prediction, job) for job in rest]
    assert [each.position for each in found] == [1, 2, 3, 4, 5]
    assert [each.expected_start - WALL for each in found] == [3000 + HOUR * ahead for ahead in range(5)]
    assert all(each.start_range[0] < each.expected_start <= each.start_range[1] for each in found)
    assert found[0].expected_because == f"when job {first} reaches its time limit"
    assert sentences(found[2], rest[2], WALL, str)[0] == "Place in line: 3rd, behind jobs 2 and 3 of ann."
    assert sentences(found[4], rest[4], WALL, str)[0] == "Place in line: 5th, behind 4 jobs of ann."


def test_a_newcomer_is_ahead_of_another_users_backlog(desk):
    desk.add_worker("a")
    backlog = [desk.submit(time="1h") for _ in range(4)]
    newcomer = desk.submit(time="1h", user="bob")
    prediction = predict(desk)
    assert reading.forecast_of(prediction, newcomer).position == 1
    assert [(each.user, each.jobs) for each in reading.forecast_of(prediction, backlog[1]).ahead] == [
        ("bob", [newcomer])
    ]


@pytest.mark.parametrize("order", ["fair", "fifo"])
def test_the_core_keeps_to_a_forecast_whose_run_times_come_true(desk, order):
    random = Random(order)
    desk.configure({"queues.small.max_cpus": 2}, order=order)
    for name in "ab":
        desk.add_worker(name, cpus=4)
    seconds = {}
    for number in range(24):
        more = [{}, {"queue": "small"}, {"nodes": 2}, {"tasks": 3, "max_running": 2}, {"after": number}, {"cpus": 4}]
        limit = random.randrange(600, 9000)
        seconds[desk.submit(time=f"{limit}s", user=random.choice("xyz"), **more[number % 6])] = limit
    desk.start()
    prediction, starts = predict(desk), {}
    waiting = seconds.keys() - desk.running()
    while running := [
        (each, *item) for each in desk.cluster.ledger.assignments.values() for item in each.allocation.running.items()
    ]:
        ends = {
            (each.allocation.job.id, key[1]): began + seconds[each.allocation.job.id] for each, key, began in running
        }
        desk.pass_time(min(ends.values()) - desk.now)
        with desk.together():
            for job, position in [task for task, at in ends.items() if at == desk.now]:
                desk.finish(job, position, seconds=seconds[job])
        desk.start()
        starts = dict.fromkeys(desk.running(), desk.now) | starts
    assert len(waiting) > 15
    assert {job: reading.times_of(prediction, job).expected_start - WALL for job in waiting} == {
        job: starts[job] for job in waiting
    }


def test_begin_times_and_dependencies_on_a_start_are_kept(desk):
    desk.add_worker("a", cpus=4)
    late = desk.submit(time="1h", begin_at=WALL + 500)
    jobs = late, desk.submit(time="1h", after_start=late), desk.submit(after=late)
    assert waits(desk, *jobs) == [500, 500, 500 + HOUR]
    found = reading.forecast_of(predict(desk), late)
    assert (found.expected_because, found.start_range) == ("at the earliest", (WALL + 500, WALL + 500))


def test_without_a_basis_there_is_a_place_and_no_time(desk):
    desk.add_worker("a")
    first, second, third = (desk.submit() for _ in range(3))
    too_big = desk.submit(cpus=2)
    prediction = predict(desk)
    found = [reading.forecast_of(prediction, job) for job in (second, third, too_big)]
    assert [(each.position, each.expected_start, each.start_range) for each in found] == [
        (1, None, None),
        (2, None, None),
        (None, None, None),
    ]
    assert f"no basis for one, since job {first} has no time limit" in found[1].expected_because
    assert "waiting alone will not" in found[2].expected_because


def test_run_times_are_learnt_for_each_user_and_survive_a_restart(desk):
    desk.add_worker("a")
    for seconds in (600, 600, 600):
        job = desk.submit(time="1h")
        desk.pass_time(seconds)
        desk.finish(job, seconds=seconds)
    desk.pass_time(10)
    desk.restart()
    desk.rejoin("a")
    desk.submit(time="2h")
    desk.start()
    stranger, last = desk.submit(time="1h", user="bob"), desk.submit()
    first, second = (reading.times_of(predict(desk), job).expected_start - WALL for job in (stranger, last))
    assert 1200 < first < 1800 and second == pytest.approx(first + HOUR)
    assert "earlier jobs" in reading.forecast_of(predict(desk), stranger).expected_because
    desk.pass_time(1500)  # longer than any of them suggests, so only the limit is left
    assert waits(desk, stranger) == [2 * HOUR - 1500]


def test_one_quick_trial_run_is_not_taken_for_the_rule(desk):
    desk.add_worker("a")
    desk.finish(desk.submit(time="5m"), seconds=0.03)
    desk.submit(time="10h")
    waiting = desk.submit()
    found = reading.times_of(predict(desk), waiting)
    assert found.expected_start - WALL > HOUR
    assert found.start_range[1] - WALL >= 10 * HOUR


def test_a_booking_delays_only_what_would_run_into_it(desk):
    desk.add_worker("a")
    desk.submit(time="30m")
    book(desk, "a", 1, 3)
    long, short = desk.submit(time="2h"), desk.submit(time="10m")
    assert [reading.times_of(predict(desk), job).expected_start - WALL for job in (long, short)] == pytest.approx(
        [3 * HOUR, 1800], abs=1
    )


def test_a_range_does_not_begin_before_a_booking_ends_or_a_begin_time_comes(desk):
    desk.add_worker("a")
    book(desk, "a", 0, 10)
    first, second = desk.submit(time="2h"), desk.submit(time="2h")
    late = desk.submit(time="1h", begin_at=WALL + 13 * HOUR)
    prediction = predict(desk)
    found = [reading.forecast_of(prediction, job) for job in (first, second, late)]
    assert [(each.start_range[0] - WALL) / HOUR for each in found] == pytest.approx([10, 10.6, 13.3], abs=0.01)
    assert found[0].expected_because == "when a booking ends"


def test_a_paused_task_is_expected_to_last_until_its_limit(desk):
    desk.add_worker("a")
    array = desk.submit(2, time="1h")
    desk.finish(array, seconds=60)
    desk.start()
    waiting = desk.submit()
    assert waits(desk, waiting) == [60]
    desk.steer(pausing.pause, array)
    assert waits(desk, waiting) == [HOUR]


def test_a_service_leaves_as_a_booking_begins_and_takes_few_steps_for_that(desk):
    desk.add_worker("a", cpus=2)
    desk.add_worker("b")
    desk.submit(name="web", service=ServiceSpec(), on=["a"])
    book(desk, "a", 1, 3)
    jobs = [desk.submit(time="5h", on=["b"]) for _ in range(3)]
    assert reading.times_of(predict(desk, work=40), jobs[2]).expected_start == pytest.approx(WALL + 10 * HOUR)


def test_timers_that_repeat_for_ever_do_not_use_up_a_forecast_or_hide_a_booking(desk):
    def tick():
        desk.cluster.timers.set("tick", desk.cluster.now + 1, tick)

    desk.add_worker("a")
    book(desk, "a", 0, 1000)
    job = desk.submit()
    tick()
    assert reading.times_of(predict(desk, work=40), job).expected_start - WALL == pytest.approx(1000 * HOUR)


def test_a_task_that_can_be_evicted_is_not_waited_for(desk):
    desk.add_worker("a", cpus=2)
    limited = desk.submit(time="1h")
    desk.submit(preemptible=True)
    desk.start()
    assert waits(desk, desk.submit(cpus=2, after=limited)) == [HOUR]
    desk.finish(limited, cause=Cause.EXITED)
    assert waits(desk, 3) == [0]


def test_the_memory_of_an_ended_task_does_not_count_as_another_programs(desk):
    desk.add_worker("a", cpus=2, gpus=1)
    desk.submit(gpus=1, time="1h")
    desk.measure("a", gpu_used={"GPU-a-0": 2**33})
    assert waits(desk, desk.submit(gpus=1)) == [HOUR]


def test_a_million_tiny_tasks_take_few_steps_and_get_an_end(desk):
    desk.add_worker("a", cpus=4)
    array = desk.submit(1_000_000)
    desk.finish(array, seconds=0.01)
    assert desk.backlog(array)
    after = desk.submit(after=array)
    prediction = predict(desk, work=2000)
    end = reading.times_of(prediction, array).expected_end
    assert end - WALL == pytest.approx(2500, rel=0.01)
    assert reading.times_of(prediction, after).expected_start == end
    assert reading.times_of(prediction, array, 500_000).expected_start - WALL == pytest.approx(1250, rel=0.15)


def test_a_job_past_the_budget_has_a_place_and_is_told_so(desk):
    desk.add_worker("a")
    with desk.together():
        jobs = [desk.submit(time="1h") for _ in range(50)]
    prediction = predict(desk, work=20)
    found = [reading.forecast_of(prediction, job) for job in jobs[1:]]
    assert [each.position for each in found] == list(range(1, 50))
    assert found[5].expected_start == WALL + 6 * HOUR
    assert (found[-1].expected_start, found[-1].ahead[0].count) == (None, 48)
    assert "further back than the forecast reaches" in found[-1].expected_because


def test_what_ifs_name_the_least_reduction_that_helps(desk):
    desk.add_worker("a", cpus=8, mem="16G")
    desk.submit(cpus=5, mem="12G", time="1h")
    desk.start()
    wide = desk.submit(cpus=8, time="1h")
    assert sooner(desk, wide) == {"cpus": ("3", 0)}
    assert sooner(desk, desk.submit(time="5h")) == {"time": ("1h", 0)}
    assert sooner(desk, desk.submit(mem="8G", time="10m")) == {"mem": ("4G", 0)}
    assert sooner(desk, desk.submit(cpus=2, after=wide)) == {}


def test_a_copy_hands_on_refusals_and_bugs_and_changes_nothing():
    changed = []

    def refuse():
        changed.append(1)
        raise BadInput("no")

    with pytest.raises(BadInput, match="no"):
        on_copy(refuse, int)
    with pytest.raises(CopyFailed, match="ZeroDivisionError"):
        on_copy(lambda: 1 // len(changed), int)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_thousands_of_tasks_that_started_together_each_end_in_the_forecast(desk, is_prepared):
    for number in range(200):
        desk.add_worker(f"w{number}", cpus=10)
    array = desk.submit(array="1-2000", time="1h")
    desk.start()
    desk.pass_time(600)
    gang = desk.submit(nodes=200, cpus=10, time="1h")
    if is_prepared:
        desk.scheduler.prepare_to_run_forward()
    prediction = predict(desk)
    assert reading.times_of(prediction, array).expected_end - WALL == pytest.approx(3000)
    assert reading.times_of(prediction, gang).expected_start - WALL == pytest.approx(3000)
