"""The virtual cluster: that it follows the core, and keeps the future from it."""

import pytest

from tests.simulate.lab import NODES, busy_log, history, swf

ONE = [{"cpus": 2}]


def easy(processors, rows):
    """EASY backfilling, written apart from the core. Returns each job's start."""
    starts, running, waiting, coming = {}, [], [], list(range(len(rows)))

    def begin(job):
        _, seconds, width, limit, _ = rows[job]
        starts[job] = now
        running.append((now + limit, width, now + seconds))
        waiting.remove(job)

    def free(at=-1):
        return processors - sum(width for limit, width, _ in running if limit > at)

    while coming or running:
        now = min([end for *_, end in running] + [rows[job][0] for job in coming[:1]])
        running[:] = [each for each in running if each[2] > now]
        while coming and rows[coming[0]][0] == now:
            waiting.append(coming.pop(0))
        while waiting and rows[waiting[0]][2] <= free():
            begin(waiting[0])
        for job in waiting[1:]:
            needed, (_, _, width, limit, _) = rows[waiting[0]][2], rows[job]
            shadow = min(at for at, *_ in running if free(at) >= needed)
            if width <= free() and (now + limit <= shadow or free(shadow) - width >= needed):
                begin(job)
    return [starts[job] - rows[0][0] for job in range(len(rows))]


@pytest.mark.parametrize("seed", range(3))
def test_fifo_starts_every_job_when_easy_backfilling_would(lab, seed):
    rows = busy_log(seed)
    assert lab.starts(swf(16, *rows), order="fifo") == easy(16, rows)


def test_without_backfill_jobs_start_in_order(lab):
    starts = lab.starts(swf(16, *busy_log(1)), order="fifo", backfill="false")
    assert starts == sorted(starts) != lab.starts(swf(16, *busy_log(1)), order="fifo")


@pytest.mark.parametrize("order", ["fair", "shortest"])
def test_the_core_cannot_tell_how_long_a_task_will_run(lab, order):
    rows = busy_log(2, 150)
    starts = lab.starts(swf(16, *rows), order=order)
    moment = sorted(starts)[75]
    changed = [
        (at, limit if start + seconds > moment else seconds, width, limit, user)
        for (at, seconds, width, limit, user), start in zip(rows, starts, strict=True)
    ]
    others = lab.starts(swf(16, *changed), order=order)
    assert [start * (start <= moment) for start in others] == [start * (start <= moment) for start in starts]
    assert others != starts


def test_the_figures_of_a_run_that_can_be_worked_out_by_hand(lab):
    found = lab.figures(swf(4, (1000, 500, 4, 100), (1010, 2, 2, 60), (1100, 20, 2, 60)))
    assert (found["jobs"], found["timed_out"], found["makespan"]) == (3, 1, 120)
    assert (found["mean_wait"], found["max_wait"]) == (30, 90)
    assert found["mean_bounded_slowdown"] == pytest.approx((1 + 92 / 10 + 1) / 3)
    assert found["utilization"] == pytest.approx((400 + 4 + 40) / 480)


def test_a_worker_is_not_lost_in_a_long_silence(lab):
    assert lab.starts(swf(1, (0, 1, 1), (2, 10**6, 1), (10**7, 1, 1))) == [0, 2, 10**7]


@pytest.mark.parametrize(
    ("jobs", "starts"),
    [
        ([{"tasks": [5, 9]}, {"tasks": [1], "after": [1]}], [0, 0, 9]),
        ([{"tasks": [5, 9]}, {"tasks": [1, 1], "after_each": 1}], [0, 0, 5, 9]),
        ([{"tasks": [5, 5], "max_running": 1}], [0, 5]),
        ([{"tasks": [5], "cpus": 2}, {"tasks": [5], "cpus": 2, "priority": 1}], [5, 0]),
        ([{"tasks": [9], "preemptible": True}, {"tasks": [5], "cpus": 2, "submitted_at": 3}], [0, 8, 3]),
        ([{"tasks": [5, 5], "total_cpus": 4}], [0, 5]),
        ([{"tasks": [5], "id": 1}, {"tasks": [5, 5], "id": 1}], [0, 0, 5]),
    ],
    ids=["after", "after each", "max running", "priority", "eviction", "parts", "pieces"],
)
def test_a_history_keeps_its_jobs_rules(lab, jobs, starts):
    assert lab.starts(history(ONE, *jobs)) == starts


def test_a_historys_settings_hold_until_they_are_set_anew(lab):
    trace = history(ONE, {"tasks": [5, 5], "queue": "small"}, settings={"queues.small.max_cpus": 1})
    assert lab.starts(trace) == [0, 5]
    assert lab.starts(trace, settings={"queues.small.max_cpus": "none"}) == [0, 0]
    assert lab.figures(trace, settings={"queues.small.users": "bob"})["skipped_by_reason"] == {
        "refused by its queue": 2
    }


def test_a_worker_of_one_user_runs_nobody_elses_tasks(lab):
    trace = history([{"cpus": 1}, {"cpus": 9, "user": "bob"}], {"tasks": [5, 5]}, {"tasks": [5, 5], "user": "bob"})
    assert lab.starts(trace) == [0, 5, 0, 0]


@pytest.mark.parametrize(("metric", "seconds"), [("wait", 0.001), ("length", 86400)])
def test_backlogs_are_worked_off_and_recalled(lab, metric, seconds):
    trace = history(ONE, {"tasks": [seconds] * 199}, {"tasks": [seconds], "priority": 1, "submitted_at": 9.5 * seconds})
    found = lab.study(trace, settings={"backlog.metric": metric}).runs[0]
    assert (found.figures.jobs, found.figures.makespan) == (200, pytest.approx(100 * seconds))
    assert [stint.began for stint in found.outcome.stints if stint.job == 2] == [pytest.approx(10 * seconds)]


def test_a_fill_offers_each_task_once_and_ends_none(lab):
    pods = "cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,1,1,600\n"
    found = lab.figures(pods, NODES + "a,8000,9,2,T4\nb,8000,9,2,T4\n", fill=1.5)
    assert (found["jobs"], found["placed"], found["gpu_allocation"], found["cpu_allocation"]) == (10, 4, 60, 25)
