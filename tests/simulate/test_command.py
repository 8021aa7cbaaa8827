"""`taskyard simulate` as a command, and its report."""

import json
import re
import shutil

import pytest

from taskyard.cli.commands import simulating
from taskyard.simulate.report import page
from tests.rig import needs
from tests.simulate.lab import NODES, busy_log, history, swf

MARKUP = "<script>alert(1)</script>"
PODS = "cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,1,1,600\n3000,1,1,300\n2000,1,2,1000\n500,1,0,0\n"
CLUSTER = NODES + "".join(f"n{number},8000,99,4,T4\n" for number in range(9))


def test_runs_are_compared_side_by_side_and_no_server_starts(rig, lab):
    trace = lab.file("log.swf", swf(16, *busy_log(1), (0, 0, 1)))
    done = rig.cli("simulate", trace, "--compare", "order=fifo,shortest")
    title, _, heads, jobs, *_ = done.stdout.splitlines()
    assert title == "log.swf on 1 worker with 16 CPUs"
    assert (heads.split(), jobs.split()) == (["order=fifo", "order=shortest"], ["Jobs", "300", "300"])
    assert "skipped: 1 (no run time)" in done.stderr
    larger = lab.file("larger.toml", "[[workers]]\ncpus = 64")
    own, more = rig.json("simulate", trace, "--compare", f"cluster=own,{larger}", "--set", "order=fifo")
    assert (own["cpus"], more["cpus"], own["settings"]) == (16, 64, {"order": "fifo"})
    assert more["mean_wait"] < own["mean_wait"]
    assert rig.server_pid is None


def test_the_same_seed_gives_the_same_bytes(rig, lab):
    arguments = "simulate", "-", "--cluster", lab.file("nodes.csv", CLUSTER), "--fill", 1.3, "--json", "--report", "r"

    def run(seed, hash_seed):
        done = rig.cli(*arguments, "--seed", seed, input=PODS, env={"PYTHONHASHSEED": hash_seed})
        return done.stdout, (rig.dir / "r").read_bytes()

    first, again, other = run(1, "1"), run(1, "2"), run(2, "1")
    assert first == again
    assert json.loads(first[0])["gpu_allocation"] != json.loads(other[0])["gpu_allocation"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--set ordr=fifo", "Did you mean order?"),
        ("--compare order=fair,lifo", "fair, fifo, shortest"),
        ("--compare seed=1,2,3,4 --compare backlog.top_k=1,2,3,4", "16 runs"),
        ("--fill 1.3", "no task of log.swf asks for any"),
        ("--fill nan", "out of range"),
        ("--report log.swf", "would overwrite the input"),
        ("--compare cluster=own,more.toml --report more.toml", "would overwrite the input"),
    ],
)
def test_a_bad_option_is_refused(rig, options, words):
    (rig.dir / "log.swf").write_text(swf(1, (0, 1, 1)))
    done = rig.cli("simulate", "log.swf", *options.split(), status=2)
    assert words in done.stderr and not done.stdout


@pytest.mark.slow
def test_a_report_shows_in_a_browser_and_loads_nothing(lab):
    needs(chromium := shutil.which("chromium"), "chromium")
    from playwright.sync_api import sync_playwright

    jobs = [{"user": MARKUP * 9, "gpus": 1, "tasks": [60] * 5}, {"cpus": 4, "tasks": [7]}, {"cpus": 9, "tasks": [1]}]
    replay = lab.study(history([{"cpus": 4, "gpus": 2}], *jobs), compare={"order": ["fair", "shortest"]})
    filled = lab.study(PODS, CLUSTER, fill=1.3)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=quiet) as browser:
        tab, asked = browser.new_page(viewport={"width": 360, "height": 700}, offline=True), []
        tab.on("request", lambda request: asked.append(request.url))
        tab.set_content(page(replay))
        assert tab.locator("h2").all_inner_texts() == [
            *("CPUs in use over time", "GPUs in use over time", "Jobs waiting over time"),
            *("The spread of waits", "Waits by job size", "Waits by user"),
        ]
        assert [line.bounding_box()["height"] > 20 for line in tab.locator("polyline").all()] == [True] * 8
        assert MARKUP in tab.inner_text("body") and "1 (could never start)" in tab.inner_text("body")
        assert tab.evaluate("[document.scripts.length, document.documentElement.scrollWidth]") == [0, 360]
        tab.set_content(page(filled))
        assert f"{filled.runs[0].figures.gpu_allocation:.2f}%" in tab.inner_text("table >> nth=0")
        assert tab.locator("polyline").count() == 2 and asked == []


@pytest.mark.parametrize("job", [{"cpus": 9, "tasks": [1]}, {"tasks": [0]}, {"tasks": [1e9] * 3}])
def test_a_report_is_written_of_any_run(lab, job):
    written = page(lab.study(history([{"cpus": 1}], job)))
    assert ("No job could start" in written) == ("cpus" in job) and "nan" not in written


def test_a_run_in_which_no_job_starts_has_no_waits(rig, lab):
    trace, cluster = lab.file("log.swf", swf(4, (0, 100, 4))), lab.file("small.toml", "[[workers]]\ncpus = 1")
    lines = rig.cli("simulate", trace, "--compare", f"cluster=own,{cluster}").stdout.splitlines()
    assert ["Mean", "wait", "0s", "-"] in map(str.split, lines)


def test_a_long_run_shows_its_progress(lab, monkeypatch, capsys):
    monkeypatch.setattr(simulating, "_NEW_LINE_SECONDS", 0)
    simulating.simulate.main([str(lab.file("log.swf", swf(16, *busy_log(1))))], standalone_mode=False)
    assert re.search(r"simulated \d+/300 tasks", capsys.readouterr().err)
