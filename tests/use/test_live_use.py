"""What running tasks are reported to use, from the worker's measurement to every place that shows it."""

import json
import os
import re
import time

import pytest

import taskyard
from taskyard.model.reporting.use import RunningQuery
from tests.rig import until
from tests.server.monitoring.test_monitoring import get
from tests.worker.scenes import UNTIL_GO, last_attempt, python

MIB = 2**20
# A daemon takes a quarter of a core, by the clock, and shares 200M with three sleeping processes.
KNOWN_LOAD = """
import os, time
data = b'x' * (200 << 20)
for _ in range(3):
    if not os.fork(): time.sleep(999)
if os.fork(): time.sleep(999)
os.setsid()
began = time.monotonic()
while True:
    if time.process_time() > (time.monotonic() - began) / 4: time.sleep(0.005)
"""


def live_usage(job):
    attempts = job.show().tasks[0].attempts
    return attempts[-1].usage if attempts else None


def is_near(value, expected):
    return value is not None and value == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_a_known_load_is_reported_everywhere_and_its_history_outlives_a_restart(yard):
    job = yard.submit(python(KNOWN_LOAD), mem="1G", cpus=2)
    until(lambda: (use := live_usage(job)) and is_near(use.cpus, 0.25) and is_near(use.mem_bytes, 205 * MIB))

    (attempt,) = yard.json("show", job)["tasks"][0]["attempts"]
    assert set(attempt["usage"]) == {"cpus", "mem_bytes", "gpu_percent", "gpu_mem_bytes"}
    assert "of 2 CPUs" in yard.cli("show", job).stdout
    (task,) = yard.client.running().tasks
    assert (task.job, task.asked.cpus, task.asked.mem_bytes) == (job.id, 2, 2**30)
    assert not yard.client.running(RunningQuery(user="someone-else")).tasks
    (row,) = yard.client.usage().rows
    for use in (task.usage, row.usage, yard.worker().usage):
        assert is_near(use.mem_bytes, 205 * MIB)
    assert is_near(row.mem_used, 0.2)
    metric = re.search(r'^taskyard_used_memory_bytes{queue="default"} (.*)', get(yard, "/metrics")[1], re.MULTILINE)
    assert is_near(float(metric[1]), 205 * MIB)

    until(lambda: len(yard.client.use_history(job.id).points) >= 2)
    yard.cli("server", "restart")
    points = yard.client.use_history(job.id).points
    assert len(points) >= 2 and is_near(points[1].usage.mem_bytes, 205 * MIB) and points[1].asked.cpus == 2

    job.cancel()
    job.wait()
    shown = yard.cli("show", job).stdout
    assert "Try --cpus 1." in shown and "Try --mem 300M." in shown
    exported = json.loads(yard.cli("export").stdout.splitlines()[1])
    assert is_near(exported["usage"]["mem_bytes"], 205 * MIB) and exported["usage"]["cpus"] > 0
    yard.cli("prune", job)


def test_memory_that_grows_and_shrinks_later_is_followed(shared):
    code = """
import os, time
def wait(name):
    while not os.path.exists(name): time.sleep(0.02)
wait('grow'); data = b'x' * (100 << 20); wait('shrink'); del data; time.sleep(999)
"""
    job = shared.submit(python(code))
    until(lambda: (use := live_usage(job)) and use.mem_bytes)
    (shared.dir / "grow").touch()
    until(lambda: is_near(live_usage(job).mem_bytes, 103 * MIB))
    (shared.dir / "shrink").touch()
    until(lambda: live_usage(job).mem_bytes < 20 * MIB)


def test_a_limit_is_enforced_on_a_task_that_has_long_been_quiet(shared):
    job = shared.submit(["sh", "-c", f'{UNTIL_GO}; exec "$@"', "sh", *python(KNOWN_LOAD)], mem="64M")
    until(lambda: (tasks := shared.client.running(RunningQuery(job=job.id)).tasks) and tasks[0].seconds > 1.5)
    (shared.dir / "go").touch()
    assert job.wait() == "failed" and last_attempt(job).cause == "memory-limit"


def hold_and_burn(folder):
    data, began = b"x" * (100 * MIB), time.process_time()
    while not os.path.exists(f"{folder}/go"):
        pass
    return time.process_time() - began if data else 0


def test_a_python_call_is_measured_while_it_runs_and_afterwards(shared, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", shared.home.path)
    with taskyard.Executor() as executor:
        future = executor.submit(hold_and_burn, str(shared.dir))

        def measured():
            tasks = [task for task in shared.client.running().tasks if task.kind == "call" and task.usage]
            return [each for each in tasks if each.usage.cpus and (each.usage.mem_bytes or 0) > 100 * MIB]

        (task,) = until(measured)
        (shared.dir / "go").touch()
        cpu_seconds = future.result()
    (attempt,) = shared.client.show(task.job).tasks[0].attempts
    assert attempt.usage.mem_bytes > 100 * MIB and attempt.cpu_seconds > cpu_seconds / 2


def test_workers_says_how_tasks_are_confined(shared):
    worker = shared.worker()
    assert worker.cpu_control in shared.cli("workers").stdout and worker.memory_control in ("cgroup", "sampling")
