"""Forecasts from a real server, and in the simulator."""

import re
import subprocess
import sys
import time

import psutil
import pytest

from taskyard.model.errors import BadInput
from taskyard.simulate import study
from tests.rig import until
from tests.simulate.lab import busy_log, swf


def test_every_way_of_asking_gives_the_forecast_and_an_estimate_submits_nothing(rig):
    rig.start(worker=False)
    rig.add_worker("a", "--cpus", "2", "--gpus", "none")
    first = rig.submit(["sleep", "600"], time="1h")
    rig.wait_for(first, "running")
    ends_at = first.show().tasks[0].attempts[0].started_at + 3600
    wide, array = rig.submit(["true"], cpus=2, time="1h"), rig.submit(["true"], cpus=2, time="1h", array="1-3")

    def hours_later(hours):
        return pytest.approx(ends_at + 3600 * hours, abs=60)

    why = rig.json("why", array)
    assert (why["position"], why["expected_start"], why["expected_end"]) == (2, hours_later(1), hours_later(4))
    assert why["start_range"][0] < why["expected_start"] < why["start_range"][1]
    assert why["ahead"] == [{"user": first.show().user, "count": 1, "jobs": [wide.id]}]
    assert rig.client.why(f"{array}.3").expected_start == hours_later(3)
    assert rig.client.why(array, forecast=False).position is None
    assert [job.position for job in rig.client.tasks(forecast=True)] == [None, 1, 2]
    until(lambda: "(2nd in line, starts in " in rig.cli("ls").stdout, "the forecast in `ls`")
    wide.update(time="10m")
    assert array.why().expected_start == pytest.approx(ends_at + 600, abs=60)
    advice = f"With --cpus 1 it would start now. If that is enough, run `taskyard update {wide} --cpus 1`."
    until(lambda: advice in rig.cli("why", wide).stdout, "the what-if")

    estimate = rig.json("submit", "--estimate", "--cpus", "2", "--shell", "true")
    assert (estimate["position"], estimate["expected_start"]) == (3, hours_later(3 + 1 / 6))
    assert "(now), since its resources are free" in rig.cli("submit", "--estimate", "--time", "1m", "true").stdout
    too_big = rig.client.estimate(["true"], cpus=3)
    assert too_big.expected_start is None
    assert "no worker can ever fit it" in too_big.notices[0]
    with pytest.raises(BadInput, match="queue"):
        rig.client.estimate(["true"], queue="missing")
    assert rig.submit(["true"], hold=True).id == array.id + 1
    until(lambda: not psutil.Process(rig.server_pid).children(), "the copies of the server to end")


def test_others_see_a_jobs_place_but_neither_its_command_nor_its_what_ifs(site):
    site.start()
    site.rig.add_worker("a", "--cpus", "2", "--gpus", "none", "--shared")
    ann, bob = site.user("ann"), site.user("bob")
    ann.wait_for(ann.submit(["sleep", "600"], time="1h", cwd="/"), "running")
    wide = ann.submit(["echo", "secret"], cpus=2, time="1h", name="private")
    assert [each.option for each in wide.why().sooner] == ["cpus"]
    seen, estimate = bob.client.why(wide.id), bob.client.estimate(["true"], cpus=2, after=wide.id)
    assert (seen.position, seen.sooner, estimate.ahead[0].jobs) == (1, [], [wide.id])
    assert not re.search("secret|private", repr((seen, estimate)))


def test_the_simulator_scores_forecasts_without_changing_the_replay(tmp_path):
    (tmp_path / "log").write_text(swf(16, *busy_log(1, count=40)))

    def figures(forecast):
        question = study.Question(str(tmp_path / "log"), None, {}, {}, 0, None, forecast)
        found = study.conduct(question, lambda *_: None)
        return found.runs[0].as_json(), [row[0] for row in found.table()[1]]

    (plain, _), (scored, titles) = figures(False), figures(True)
    scores = scored["forecast"]
    assert scored | {"forecast": None} == plain
    assert scores["sampled"] == 40 > scores["waited"] >= scores["scored"] > 5
    assert 0 < scores["range_coverage"] <= 1
    assert scores["median_error_from_limits"] > 0
    assert "Starts within the 80% range" in titles


def test_calls_that_wait_for_futures_have_forecasts_and_so_have_the_jobs_behind_them(yard):
    program = """
import time, taskyard
pool = taskyard.Executor(time="1h", cpus=2, priority="high", detach=True)
future = pool.submit(time.sleep, 600)
for _ in range(3):
    future = pool.submit(time.sleep, future)
print(future.task, flush=True)
time.sleep(600)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], env=yard.env, cwd=yard.dir, stdout=subprocess.PIPE
    ) as client:
        try:
            assert client.stdout.readline() == b"1.3\n"
            yard.wait_for(yard.client.job(1), "running")
            behind, after = yard.submit(["true"], time="5h", priority="low"), yard.submit(["true"], after=[1])
            starts = [yard.client.why(each).expected_start for each in ("1", behind, after)]
        finally:
            client.kill()
    assert [round((start - time.time()) / 3600) for start in starts] == [1, 4, 4]
