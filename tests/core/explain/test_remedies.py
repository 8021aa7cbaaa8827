"""The commands that `why` advises do what they promise, and a wait on another job names its root cause."""

import re
import shlex

import pytest

from taskyard.cli.commands.control import update
from taskyard.core.lifecycle import task_control


def follow_advice(desk, job):
    """Parse the first advised command as the command line does, and carry it out."""
    command, *_ = re.findall(r"`taskyard update ([^`]*)`", " ".join(each.remedy for each in desk.why(job).reasons))
    given = update.make_context("update", shlex.split(command)).params
    (named,), _ = given.pop("ids"), given.pop("as_json")
    desk.update(int(named), **{name: value for name, value in given.items() if not name.startswith("by_")})


@pytest.mark.parametrize(
    "options",
    [
        {"cpus": 64},
        {"mem": "1T"},
        {"gpus": 8, "cpus": 5, "mem": "65G"},
        {"gpus": 2, "gpu_mem": "80G"},
        {"gpu_mem": "17G"},
        {"resources": {"licence": 5, "port": 1}},
        {"labels": {"disk": "nvme"}},
        {"on": ["absent"]},
        {"avoid": ["large", "small"]},
        {"cpus": 3, "queue": "capped"},
        {"gpus": 2, "queue": "capped"},
    ],
    ids=str,
)
def test_the_advised_update_lets_the_job_start(desk, options):
    desk.configure({"queues.capped.max_cpus": 2, "queues.capped.max_gpus": 1.5})
    desk.add_worker("small", cpus=1, mem="1G", resources={"licence": 1, "port": 1})
    desk.add_worker("large", cpus=4, mem="63.7G", gpus=2, resources={"licence": 2, "port": 1}, labels={"disk": "ssd"})
    job = desk.submit(**options)
    assert desk.running() == set()
    follow_advice(desk, job)
    assert desk.running() == {job}


def test_the_advice_on_max_running_lets_more_run(desk):
    desk.add_worker("w", cpus=8)
    follow_advice(desk, job := desk.submit(8, max_running=2))
    assert desk.slots(job) == {"w": 4}


@pytest.mark.parametrize("options", [{"gpu_mem": "1G"}, {"labels": {"k": "v"}}, {"avoid": ["w"]}], ids=str)
def test_no_update_is_advised_where_none_would_do(desk, options):
    desk.add_worker("w")
    (reason,) = desk.why(desk.submit(**options)).reasons
    assert "taskyard update" not in reason.remedy and "submit it again" in reason.remedy.lower()


def test_the_root_of_a_long_chain_is_named_until_it_is_released(desk):
    desk.add_worker("w")
    with desk.together():
        root = last = desk.submit(hold=True)
        for _ in range(1100):
            last = desk.submit(after=last)
    (reason,) = desk.why(last).reasons
    assert reason.message == f"waiting for job {last - 1} to succeed, but job {root} is held"
    assert reason.remedy == f"Run `taskyard release {root}`."
    desk.steer(task_control.release, root)
    assert [each.remedy for each in desk.why(last).reasons] == [""]


def test_only_the_task_that_is_waited_for_can_be_the_root_cause(desk):
    parent = desk.submit(2)
    desk.steer(task_control.hold, parent, 1)
    remedies = [desk.why(desk.submit(after=(parent, index))).reasons for index in (0, 1)]
    assert [each[-1].remedy for each in remedies] == ["", f"Run `taskyard release {parent}.1`."]


def test_a_killed_worker_stays_dead_across_a_restart_and_offers_nothing(desk):
    for name in ("killed", "stopped", "alive"):
        desk.add_worker(name, gpus=1)
    desk.report("killed", leaving=True, gone=True, killed=True)
    desk.report("stopped", leaving=True, gone=True)
    desk.restart()
    assert {each.name: each.state for each in desk.scheduler.workers.views("")} == {
        "alive": "reconnecting",
        "killed": "dead",
    }
    assert desk.scheduler.usage.offered()[::2] == (1000, 1000)
    desk.rejoin("killed")
    assert desk.scheduler.usage.offered()[::2] == (2000, 2000)
