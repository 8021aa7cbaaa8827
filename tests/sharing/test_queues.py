"""Queues, as an admin sets them up and users submit to them."""

import pytest

from tests.rig import until
from tests.sharing.team import attempts, running, waits_for

QUEUES = """
sharing = "strict"
[queues.default]
weight = 20
[queues.research]
weight = 50
[queues.ci]
weight = 30
"""


def apply(team, text):
    team.do("config apply -", input=text)


def queue(team, name):
    (found,) = [each for each in team.rig.json("queues") if each["name"] == name]
    return found


@pytest.mark.slow
def test_a_strict_quota_outlasts_a_crash_and_lends_only_to_preemptible_work(team):
    apply(team, QUEUES)
    job = team.submit("--queue research --array 1-12")
    waits_for(job, "no-workers")
    team.add("a", 4)
    team.add("b", 6)
    assert running(job, 5) == {"a": 2, "b": 3}
    waits_for(job, "quota")
    team.crash_server()
    team.start_server()
    waits_for(job, "quota")
    extra = team.submit("--queue research --preemptible --array 1-2")
    running(extra, 2)
    table = [line.split() for line in team.do("queues").stdout.splitlines()]
    assert table[0] == ["QUEUE", "WEIGHT", "SHARE", "USED", "CPUS", "RUNNING", "PREEMPTIBLE", "WAITING"]
    assert ["research", "50", "50%", "50%", "5", "5", "2", "7"] in table
    team.finish(extra)
    team.do("config set sharing borrow")
    assert running(job, 10) == {"a": 4, "b": 6}
    team.do("config set sharing strict")
    team.finish(job)
    assert {len(tries) for tries in attempts(job)} == {1}


def test_busy_queues_share_by_weight_and_an_idle_one_lends_its_room(team):
    apply(team, "queues.research.weight = 3\n[queues.ci]")
    research, ci = (team.submit(f"--queue {name} --array 1-20") for name in ("research", "ci"))
    team.add("a", 8)
    running(research, 6)
    running(ci, 2)
    team.do(f"cancel {ci}")
    running(research, 8)


def test_a_cap_holds_until_it_is_lifted_and_the_queue_outlasts_it(team):
    team.add("a", 4)
    team.do("config set queues.ci.max_cpus 2")
    job = team.submit("--queue ci --array 1-4")
    running(job, 2)
    assert "queues.ci.max_cpus is 2" in team.do(f"why {job}").stdout
    team.do("config set queues.ci.max_cpus none")
    running(job, 4)
    assert (job.show().queue, queue(team, "ci")["cpus"]) == ("ci", 4)
    team.do("config unset queues.ci.weight")
    assert job.show().queue == "ci"


@pytest.mark.parametrize("cap", ["max_gpus", "max_gpus_per_user"])
def test_a_cap_on_gpus_leaves_other_tasks_alone(team, cap):
    team.rig.add_worker("a", "--cpus", 4, "--gpus", "GPU-aa,GPU-bb")
    team.do(f"config set queues.default.{cap} 1")
    job = team.submit("--gpus 1 --array 1-2")
    running(job, 1)
    waits_for(job, "quota")
    team.finish(team.submit())
    team.finish(job)


def test_a_queue_gives_its_jobs_labels_and_defaults(team):
    apply(team, '[queues.ci]\nlabels = { kind = "small" }\ndefault_mem = "300M"\nmax_time = "1s"')
    team.add("a", 4)
    team.add("b", 1, "--label kind=small")
    job = team.submit("--queue ci")
    assert job.wait(60) == "timed-out"
    assert (attempts(job)[0][0].worker, job.show().asks.mem) == ("b", 300 * 2**20)


def test_a_job_moves_between_queues_with_its_running_tasks(team):
    team.add("a", 3)
    apply(team, "queues.ci.max_cpus = 1\nqueues.research.max_cpus = 2")
    job = team.submit("--queue ci --array 1-4")
    other = team.submit("--hold")
    running(job, 1)
    assert [each["id"] for each in team.rig.json("ls", "--queue", "ci")] == [job.id]
    team.do(f"update {job} --queue research")
    running(job, 2)
    assert (queue(team, "ci")["cpus"], queue(team, "research")["cpus"]) == (0, 2)
    assert [each["id"] for each in team.rig.json("ls", "--queue", "research")] == [job.id]
    assert "removed queue research" in team.do("config unset queues.research").stderr
    running(job, 3)
    team.crash_server()
    team.start_server()
    assert [each["id"] for each in team.rig.json("ls", "--queue", "default")] == [job.id, other.id]
    until(lambda: [(each.name, each.cpus) for each in team.rig.client.queues()] == [("ci", 0), ("default", 3)])
    team.finish(job)


def test_a_key_makes_one_job_across_a_crash_and_a_change_of_the_queues_defaults(team):
    team.add("a", 1)
    team.do("config set queues.ci.default_time 1h")
    first = team.submit("--queue ci --key nightly", "echo ran >> runs")
    team.crash_server()
    team.start_server()
    team.do("config set queues.ci.default_time 2h")
    assert team.submit("--queue ci --key nightly", "echo ran >> runs") == first
    assert first.wait(60) == "succeeded"
    assert (len(team.rig.client.jobs()), team.rig.lines("runs")) == (1, ["ran"])
