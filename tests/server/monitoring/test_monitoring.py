"""Metrics, health, usage, history and the log of decisions."""

import asyncio
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest

from taskyard.model.command.spec import JobSpec
from taskyard.model.reporting.reports import Level
from taskyard.server.api import submitting
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.monitoring import decisions, sampling
from taskyard.server.monitoring.monitor import Monitor
from taskyard.server.streams.live_use import LiveUse
from taskyard.store.backends.sqlite import SqliteStore
from tests.rig import kill, needs, until
from tests.server.plain_http import get
from tests.server.standin import finish_tasks

PAGE = Path(__file__).parents[3] / "docs/administration/monitoring.md"


def samples(rig):
    return {name: float(value) for name, value in re.findall(r"^(taskyard\S+) (\S+)$", get(rig, "/metrics")[1], re.M)}


def log_of(rig):
    return Path(rig.home.server_log).read_text()


def test_metrics_count_what_happened_in_series_that_work_never_adds_to(yard):
    before = samples(yard)
    assert get(yard, "/healthz") == (200, "ok\n")
    yard.submit(shell="exit {}", array="0-2", name="odd one").wait()
    yard.wait_for(yard.submit(["sleep", "600"], array="1-3", cpus=2, mem="1M"), "running")
    yard.add_worker("another", "--cpus", 1, "--gpus", "none")
    after = samples(yard)
    assert after.keys() == before.keys()
    expected = {
        'attempts_ended_total{queue="default",state="failed"}': 2,
        'attempts_ended_total{queue="default",state="succeeded"}': 1,
        'jobs_submitted_total{queue="default"}': 2,
        'jobs{queue="default"}': 1,
        'tasks{queue="default",state="waiting"}': 2,
        'held_cpus{queue="default"}': 2,
        'held_memory_bytes{queue="default"}': 2**20,
        'workers{state="ready"}': 2,
        "offered_cpus": 3,
        "job_wait_seconds_count": 2,
    }
    assert {name: after[f"taskyard_{name}"] for name in expected} == expected
    page = PAGE.read_text()
    names = re.findall(r"^# TYPE (taskyard\S+)", get(yard, "/metrics")[1], re.M)
    assert sorted(names) == sorted(re.findall(r"`(taskyard_\w+)`", page))


@pytest.mark.slow
def test_prometheus_scrapes_a_listening_server_as_the_docs_say(site):
    needs(shutil.which("prometheus") and shutil.which("promtool"), "prometheus")
    rig, scraper = site.rig, site.user("prometheus")
    rig.submit(["true"], array="1-7")
    checked = subprocess.run(["promtool", "check", "metrics"], input=get(rig, "/metrics")[1], text=True)
    assert checked.returncode == 0

    (address,) = scraper.client.endpoint.addresses
    host, port = address.split(":")
    (rig.dir / "taskyard.pem").write_text(ssl.get_server_certificate((host, int(port))))
    (rig.dir / "taskyard.token").write_text(scraper.token)
    (config,) = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.S)
    (rig.dir / "config.yml").write_text("global: {scrape_interval: 500ms}\n" + config.replace("box:7477", address))

    def listening():
        return [each.laddr for each in psutil.Process(prometheus.pid).net_connections() if each.status == "LISTEN"]

    def values(query):
        with suppress(ConnectionError, json.JSONDecodeError), closing(HTTPConnection(*own)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': query})}")
            return [each["value"][1] for each in json.load(connection.getresponse())["data"]["result"]]

    command = ["prometheus", "--config.file=config.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen(command, cwd=rig.dir, env=rig.env) as prometheus:
        try:
            (own,) = until(listening, "Prometheus to listen")
            # A scrape that outlasts the short interval fails, and hides the values until the next one.
            until(lambda: values("up") == ["1"], "a scrape to succeed")
            assert until(lambda: values('taskyard_tasks{state="waiting"}'), "the values") == ["7"]
        finally:
            prometheus.kill()


def test_the_server_loads_the_libraries_for_pages_and_metrics_only_when_they_are_used():
    check = "import sys, unittest.mock as u, taskyard.server.main as m; m.application(u.Mock()); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout.split()
    assert {"taskyard.web.app", "jinja2", "markupsafe", "prometheus_client"} & set(loaded) == {"taskyard.web.app"}


def test_usage_counts_running_tasks_and_what_finished_ones_used_across_a_crash(rig):
    rig.start(worker=False, max_memory_percent=100, **{"queues.gpu.weight": 1})
    assert "nothing has run" in rig.cli("usage").stderr
    rig.add_worker("w", "--cpus", 4, "--gpus", "0")
    idle = rig.submit(["sleep", "0.5"], cpus=2, gpus=0.5, queue="gpu", time="100s", mem="1G")
    running = rig.submit(["sleep", "600"])
    idle.wait()
    rig.wait_for(running, "running")
    attempt = idle.show().tasks[0].attempts[0]
    hours = (attempt.ended_at - attempt.started_at) / 3600
    ongoing, ended = rig.json("usage", "--since", "1h")["rows"]
    assert (ongoing["queue"], ongoing["cpu_hours"] > 0) == ("default", True)
    assert ongoing["cpu_used"] is None or ongoing["cpu_used"] < 0.2  # it sleeps, and may not have been measured yet
    assert ended["cpu_hours"] == 4 * ended["gpu_hours"] == pytest.approx(2 * hours, rel=0.5)
    assert ended["time_used"] == pytest.approx(ended["cpu_hours"] / 2 * 3600 / 100)
    assert 0 <= ended["cpu_used"] < 0.2
    kill(rig.server_pid)
    assert rig.json("usage")["rows"][1] == ended
    assert [line.split()[0] for line in rig.cli("usage").stdout.splitlines()][::3] == ["USER", "total"]
    assert "--since: '3' has no unit" in rig.cli("usage", "--since", "3", status=2).stderr


def test_each_minutes_level_is_saved_unless_nothing_went_on(tmp_path, monkeypatch):
    async def scenario(store):
        loop, now = CommitLoop(store), [6e8]
        monkeypatch.setattr(sampling, "time", type("Clock", (), {"time": lambda: now[0]}))
        running, monitor = asyncio.create_task(loop.run()), Monitor(loop, LiveUse(loop))
        for sample in range(24):
            if sample == 9:
                prepared = submitting.prepare(JobSpec(command=["true"], array="1-8"), "ann", None)
                await loop.apply(lambda prepared=prepared: submitting.submit(loop, prepared))
            await monitor.sampler.tend()
            await loop.apply(lambda: None)
            now[0] += sampling.SAMPLE_SECONDS
        found = await monitor.sampler.over_last(1)
        await loop.close(running)
        return found

    with closing(SqliteStore(tmp_path)) as store:
        found = asyncio.run(scenario(store))
        with store.reading() as db:
            assert db.execute("SELECT count(*) FROM levels").fetchone() == (2,)
    assert found.levels[-5:] == [Level(), *[Level(waiting=8)] * 4]
    assert (found.now, found.start + 60 * found.step_seconds) == (Level(waiting=8), 6e8 + 300)


def test_the_job_counts_agree_with_the_store_through_moves_retries_and_a_restart(yard):
    def check():
        jobs = yard.client.jobs(all=True)
        for queue in yard.client.queues():
            own = [job for job in jobs if job.queue == queue.name]
            assert queue.waiting == sum(job.counts.get("waiting", 0) for job in own)
            assert samples(yard)[f'taskyard_jobs{{queue="{queue.name}"}}'] == sum(not job.ended_at for job in own)
            for state in ("waiting", "held", "failed"):
                found = json.loads(get(yard, f"/api/v1/search?queue={queue.name}&state={state}")[1])["jobs"]
                assert [job["id"] for job in found] == [job.id for job in reversed(own) if job.state == state]

    yard.client.config({"queues.other.weight": 1})
    (failed := yard.submit(["false"], array="1-3")).wait()
    yard.client.drain("w")
    moved, held = yard.submit(["true"], array="1-5"), yard.submit(["true"], hold=True)
    restart = partial(yard.cli, "server", "restart")
    for change in (partial(moved.update, queue="other"), failed.retry, held.release, restart, moved.hold, held.cancel):
        change()
        check()


def test_the_log_says_what_was_decided_and_why(yard):
    yard.wait_for(yard.submit(["sleep", "600"], cpus=2, preemptible=True, name="filler"), "running")
    yard.wait_for(yard.submit(["sleep", "600"], time="1h"), "running")
    yard.submit(["true"], cpus=2)
    yard.submit(["true"])
    until(lambda: "job 4 waits" in log_of(yard) and "has resources reserved" in log_of(yard))
    yard.client.drain("w")
    yard.client.cancel("1-4")
    yard.client.config(kill_grace="3s")
    until(lambda: "is drained" in log_of(yard))
    for line in [
        r"job 1 'filler' of \S+ joined queue default; it has 1 task of 2 CPUs",
        r"job 1 starts on w after \S+: its turn came, and it fits there \(least-load\)",
        r"task 1\.0 will run again, as attempt 1 ended on w: it was evicted for job 2",
        r"job 3 waits: 1 worker is busy: .*",
        r"job 3 has resources reserved on w: it is first in line, and does not fit yet",
        r"\S+ asked to cancel 1-4, which applied to 4 tasks",
        r"job 3 ended: 1 cancelled",
        r"settings changed: kill_grace",
        r"worker w is drained",
    ]:
        assert len(re.findall(rf"INFO {line}$", log_of(yard), re.M)) == 1, line


def test_the_log_is_bounded_in_rate_and_size(rig):
    rig.start(worker=False)
    rig.submit(["true"], array="1-20000", retries=1)
    finish_tasks(rig, 14_000)
    until(lambda: "left out" in log_of(rig))
    assert decisions.BURST_LINES <= log_of(rig).count("will run again") < 1000

    os.truncate(rig.home.server_log, decisions.LARGEST_LOG_BYTES + 1)
    until(lambda: os.path.exists(f"{rig.home.server_log}.1"))
    rig.submit(["true"], name="afterwards")
    assert "afterwards" in log_of(rig)
    assert len(log_of(rig)) < 10_000
