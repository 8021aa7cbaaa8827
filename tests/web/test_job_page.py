"""What a job's page says of its output and its waits, and what its dialogs promise."""

import re
import shlex
import sys
import time
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

import taskyard
from tests.rig import until
from tests.web.browsing import await_dialog, confirm, open_page

pytestmark = pytest.mark.slow

# Each step is drawn, so these bars write as much in a moment as they would in minutes.
BARS = """
import sys
from tqdm import tqdm, trange
print("settings", flush=True)
for _ in trange(3000, desc="single", mininterval=0, miniters=1): pass
for epoch in trange(2, desc="outer"):
    for _ in trange(600, desc="inner", leave=False, mininterval=0, miniters=1): pass
    tqdm.write(f"epoch {epoch} done", file=sys.stderr)
"""
RICH = """
from rich.console import Console
from rich.progress import Progress
print("before", flush=True)
with Progress(console=Console(force_terminal=True, width=70, _environ={"TERM": "xterm"})) as bars:
    tasks = [bars.add_task(name, total=150) for name in ("first", "second")]
    for _ in range(150):
        for task in tasks: bars.update(task, advance=1, refresh=True)
"""


def shown_output(tab, rig, job):
    job.wait()
    open_page(tab, rig, f"/jobs/{job}")
    return [line.removesuffix("\n") for line in tab.locator("#output span").all_text_contents()]


def test_progress_bars_show_as_in_a_terminal_and_leave_the_earlier_lines(tab, shared):
    bars, rich = (shared.submit([sys.executable, "-c", program]) for program in (BARS, RICH))
    lines = shown_output(tab, shared, bars)
    assert len(bars.logs("stderr")) > 2 * 64 * 1024
    expected = ["settings", r"single: 100%.* 3000/3000 .*", "epoch 0 done", "epoch 1 done", r"outer: 100%.* 2/2 .*"]
    assert re.fullmatch("\n".join(expected), "\n".join(lines)), lines
    expect(tab.locator(".cut")).to_have_count(0)
    lines = shown_output(tab, shared, rich)
    assert re.fullmatch(r"before\nfirst .* 100% .*\nsecond .* 100% .*", "\n".join(lines)), lines


def test_backspaces_and_titles_are_obeyed_and_a_cut_is_marked(tab, shared):
    codes = shared.submit(["printf", r"\033]0;title\007spin |\b/\b-\bdone\n"])
    assert shown_output(tab, shared, codes) == ["spin done"]
    assert shown_output(tab, shared, shared.submit(["seq", "201"]))[0] == "2"
    expect(tab.locator(".cut")).to_contain_text("Earlier output is not shown")


def test_files_are_named_by_their_real_paths_and_each_attempt_has_its_output(tab, shared):
    script = "echo out $TASKYARD_ATTEMPT; echo oops >&2; [ $TASKYARD_ATTEMPT = 2 ]"
    job = shared.submit(shell=script, error="logs/{job}-{index:3}-{host}{restarts}.err")
    job.wait()
    shared.client.retry(job.id)
    assert shown_output(tab, shared, job) == ["out 2"]
    latest = tab.locator(".file code").inner_text()
    assert f"`{latest}`" in shared.cli("logs", job).stderr
    tab.get_by_role("link", name="Output of attempt 1").click()
    expect(tab.locator("#output span")).to_have_text(["out 1"])
    assert {latest, tab.locator(".file code").inner_text()} == set(map(str, (shared.dir / "logs").iterdir()))
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == b"out 1\n"
    tab.get_by_role("link", name="stderr").click()
    expect(tab.locator("#printed")).not_to_contain_text("Nothing was printed")


def test_a_file_on_a_worker_without_shared_files_is_named_by_its_path_there(tab, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shared.dir)
    worker = shared.add_worker("apart", "--no-shared-files", "--gpus", "none", cwd=tmp_path)
    job = shared.client.submit(["echo", "hello"], output="out-{job}.txt", on="apart")
    assert shown_output(tab, shared, job) == []
    assert Path(tab.locator(".file code").inner_text()).read_text() == "hello\n"
    worker.terminate()
    worker.wait()


def test_a_search_for_an_id_puts_that_job_or_task_first(tab, shared):
    job = shared.submit(["true"], array="30-40", hold=True, name="wanted")
    for _ in range(55):
        shared.submit(["true"], name=f"run-{job}.37-#{job}", hold=True)
    open_page(tab, shared, "/jobs")
    for text, path in ((f"{job}", job), (f"{job}.37", f"{job}.37"), (f"#{job}", job)):
        tab.get_by_role("searchbox").fill(text)
        expect(tab.locator("tbody .name a").first).to_have_attribute("href", f"/jobs/{path}")


@pytest.mark.parametrize(("options", "cause"), [({"hold": True}, "is held"), ({"cpus": 9, "gpus": 1}, "can never")])
def test_a_wait_on_a_job_that_cannot_start_names_it_with_a_command_that_works(tab, shared, options, cause):
    root = shared.submit(["true"], **options)
    last = shared.submit(["true"], after=shared.submit(["true"], after=root))
    open_page(tab, shared, f"/jobs/{last}")
    expect(tab.locator("#why")).to_contain_text(f"job {root} {cause}")
    command = tab.locator("#why code").inner_text()
    assert f"`{command}`" in shared.cli("why", last).stdout
    shared.cli(*shlex.split(command)[1:])
    assert last.wait() == "succeeded"


def test_a_mistake_in_the_retry_dialog_is_shown_beside_its_field(tab, shared):
    (job := shared.submit(shell="[ $TASKYARD_ATTEMPT = 2 ]")).wait()
    open_page(tab, shared, f"/jobs/{job}")
    tab.get_by_role("button", name="Retry").click()
    await_dialog(tab)
    tab.get_by_label("Memory").fill("8")
    tab.get_by_label("Time limit").fill("1h")
    tab.get_by_role("button", name="Retry job").click()
    expect(tab.get_by_label("Memory")).to_have_accessible_description(re.compile("'8' has no unit"))
    expect(tab.get_by_label("Time limit")).to_have_value("1h")
    assert tab.evaluate("window.neverReloaded") and job.state == "failed"
    tab.get_by_label("Memory").fill("80M")
    tab.get_by_role("button", name="Retry job").click()
    expect(tab.locator("#details")).to_contain_text("80M of memory, at most 1h")


def test_retry_of_a_skipped_job_leads_to_what_failed(tab, shared):
    failed = shared.submit(["false"])
    (skipped := shared.submit(["true"], after=failed)).wait()
    open_page(tab, shared, f"/jobs/{skipped}")
    tab.get_by_role("button", name="Retry").click()
    expect(tab.get_by_role("dialog")).to_contain_text(f"leave it skipped, since job {failed} ended as failed")
    expect(tab.get_by_role("dialog").get_by_role("button")).to_have_count(0)
    tab.get_by_role("link", name=f"Open job {failed}").click()
    expect(tab.locator("#state")).to_have_text("failed")


def test_cancel_of_calls_promises_no_retry(tab, shared):
    with taskyard.Executor(client=shared.client) as pool:
        future = pool.submit(time.sleep, 600)
        job = until(lambda: shared.client.jobs(state="running"))[0]
        open_page(tab, shared, f"/jobs/{job.id}")
        tab.get_by_role("button", name="Cancel").click()
        expect(tab.get_by_role("dialog")).to_contain_text("A cancelled call of this job cannot be retried")
        expect(tab.get_by_role("dialog")).not_to_contain_text("retry later")
        tab.get_by_role("button", name="Cancel job").click()
        expect(tab.locator("#notices")).to_contain_text("stays open")
        until(future.done)


def test_cancel_on_an_unreachable_worker_is_pending_and_its_notice_goes_once_it_is_done(tab, shared):
    shared.wait_for(job := shared.submit(["sleep", "600"]), "running")
    (agent := psutil.Process(shared.agent_pid(shared.worker().pid))).suspend()
    try:
        shared.client.config(unreachable_after="1s")
        until(lambda: shared.worker().state == "unreachable")
        shared.client.config(unreachable_after=None)
        open_page(tab, shared, f"/jobs/{job}")
        tab.get_by_role("button", name="Cancel").click()
        expect(tab.get_by_role("dialog")).to_contain_text("Worker w does not answer")
        expect(tab.get_by_role("dialog")).not_to_contain_text("stops the processes")
        tab.get_by_role("button", name="Cancel job").click()
        expect(tab.get_by_role("status")).to_have_text("The cancel of 1 task is pending.")
    finally:
        agent.resume()
    expect(tab.locator("#state")).to_have_text("cancelled")
    expect(tab.locator("main")).not_to_contain_text("pending", timeout=2000)  # long before notices expire anyway


def test_hours_that_were_run_before_a_move_stay_with_the_old_queue(tab, theatre):
    def cpu_hours():
        open_page(tab, theatre, "/usage")
        cells = [row.locator("td").all_inner_texts() for row in tab.locator("tbody tr").all()]
        return {row[1]: float(row[3].strip("<").replace(",", "")) for row in cells}

    theatre.client.config({"queues.before.weight": 1, "queues.after.weight": 1})
    theatre.attach("box", cpus=1, started_ago_seconds=7200)
    job = theatre.submit({"running": 1}, queue="before")
    theatre.client.update(job.id, queue="after")
    assert cpu_hours() == pytest.approx({"before": 2, "after": 0}, abs=0.05)
    tab.goto(f"{theatre.web.origin}/jobs/{job}")
    confirm(tab, "Cancel", "Cancel job")
    expect(tab.locator("#state")).to_have_text("cancelled")
    assert cpu_hours() == pytest.approx({"before": 2, "after": 0}, abs=0.05)


def test_a_page_says_when_its_updates_are_paused(tab, shared):
    job = shared.submit(shell="seq 150; until [ -e paused ]; do sleep 0.05; done; echo last")
    until(lambda: job.logs().endswith(b"150\n"))
    open_page(tab, shared, f"/jobs/{job}")
    expect(tab.locator("#paused")).to_be_hidden()
    tab.locator("#output span").first.scroll_into_view_if_needed()
    expect(tab.locator("#paused")).to_contain_text("scrolled back")
    tab.locator("h1").select_text()
    expect(tab.locator("#paused")).to_contain_text("text is selected")
    expect(tab.locator("#paused")).to_be_in_viewport()
    (shared.dir / "paused").touch()
    tab.get_by_role("button", name="Resume").click()
    expect(tab.locator("#paused")).to_be_hidden()
    expect(tab.locator("#output span").last).to_have_text("last")
