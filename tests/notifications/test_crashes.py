"""Schedules and notifications while the server is killed at random, and across a failover."""

import random
import time
from collections import Counter

import pytest

from tests.failover.conftest import pair  # noqa: F401 - a fixture
from tests.rig import kill, until

SCHEDULES, KILLS = 6, 8


def make_schedules(rig, hook, count):
    """Each run notes its job and its time. Half of the schedules overlap."""
    note = "echo $TASKYARD_JOB_ID $TASKYARD_SCHEDULED_AT >> runs-"
    options = {"every": "1s", "notify": hook.url, "notify_on": "start,end", "cpus": 0.1}
    return [rig.submit(shell=f"{note}{n}", name=str(n), overlap=n % 2 == 0, **options) for n in range(count)]


def check(rig, hook, first_runs):
    """Stop the schedules, and check that each run was made and ran once, and that both of its messages arrive."""
    counts = [rig.client.pause_schedule(first).runs for first in first_runs]
    jobs = rig.client.jobs(all=True)
    assert rig.client.wait([job.id for job in jobs], 60).counts == {"succeeded": sum(counts)}
    for number, count in enumerate(counts):
        ids, times = zip(*map(str.split, rig.lines(f"runs-{number}")), strict=True)
        assert sorted(map(int, ids)) == [job.id for job in jobs if job.name == str(number)]
        assert len(set(times)) == len(times) == count
    expected = {(job.id, event) for job in jobs for event in ("start", "end")}
    until(lambda: set(hook.events()) == expected, "every message")
    assert len({message["id"] for message in hook.messages}) == len(expected)  # a repeat has the id of its first
    return jobs


def has_moved_on(rig):
    """Whether each schedule that need not wait for its last run is next due in the future."""
    now = time.time()
    return all(each.next_at > now for each in rig.client.schedules() if each.overlap)


@pytest.mark.slow
def test_with_the_server_killed_at_random_each_run_is_made_once_and_each_message_arrives(yard, hook):
    chance = random.Random(19)
    hook.status = lambda: 500 if chance.random() < 0.05 else 200
    first_runs = make_schedules(yard, hook, SCHEDULES)
    began_at, seen_at = first_runs[0].show().begin_at, []
    for _ in range(KILLS):
        until(lambda: has_moved_on(yard), "the schedules to catch up")
        seen_at.append(yard.client.schedules()[0].next_at - 1)
        time.sleep(max(seen_at[-1] + 1 + chance.uniform(-0.01, 0.06) - time.time(), 0))  # about when runs are made
        kill(yard.server_pid)
        yard.start(worker=False)
    hook.status = lambda: 200
    check(yard, hook, first_runs)

    made = Counter(int(line.split()[1]) for line in yard.lines("runs-0"))
    assert [made[int(at)] for at in (began_at, *seen_at)] == [1] * (KILLS + 1)  # no time that it passed was lost


@pytest.mark.slow
def test_a_standby_takes_over_the_schedules_and_the_undelivered_messages(pair, hook):  # noqa: F811
    first = pair.start_first().first
    pair.start_second()
    owner = pair.site.user(first.client.identity().user, role="admin")
    owner.add_worker("w", "--cpus", 2, "--gpus", "none")
    hook.status = lambda: 503
    first_runs = make_schedules(owner, hook, 2)
    until(lambda: hook.requests, "a failed delivery")
    kill(first.server_pid)
    hook.status = lambda: 200
    taken_over = owner.client.schedules()
    until(lambda: owner.client.schedules()[1].runs > taken_over[1].runs, "a run under the new leader")
    check(owner, hook, first_runs)
