"""`logs` of more than one page, and of failed tasks."""

import random

from taskyard.model.api import OutputQuery
from tests.rig import kill


def test_failed_tasks_get_a_heading_on_a_line_of_its_own_even_without_output(shared):
    script = "case {} in ok) echo fine;; mute) exit 2;; *) printf '1\\n2'; echo e >&2; exit 1;; esac"
    job = shared.submit(shell=script, each=["a\033", "ok", "mute", "b"])
    job.wait()
    a, mute, b = (
        f"==> {job}.{title} failed: exit status {status} <==\n"
        for title, status in [("0 (a\\x1b)", 1), ("2 (mute)", 2), ("3 (b)", 1)]
    )
    done = shared.cli("logs", job, "--failed")
    assert (done.stdout, done.stderr) == (f"{a}1\n2\n{mute}{b}1\n2\n", "e\ne\n")
    assert shared.cli("logs", job, "--failed", "--stderr", "--tail", 1).stdout == f"{a}e\n{mute}{b}e\n"
    assert shared.cli("logs", job, "--failed", "--tag").stdout == "a\\x1b\t1\na\\x1b\t2\nb\t1\nb\t2\n"


def test_an_answer_that_breaks_off_goes_on_after_its_last_whole_page(yard):
    data = random.Random(1).randbytes(12_000_000)
    (yard.dir / "data").write_bytes(data)
    job = yard.submit(["cat", "data"])
    job.wait()
    pages = yard.client.output(job, OutputQuery())
    first = next(pages)
    assert first.more
    kill(yard.server_pid)
    yard.start(worker=False)
    assert b"".join(piece.data for page in (first, *pages) for piece in page.pieces) == data


def test_skipped_tasks_are_counted_and_do_not_hide_the_failures(shared):
    job = shared.submit(["sh", "-c", "echo oops; exit 1"], array="1-500", max_fails=1, max_running=1)
    job.wait(60)
    done = shared.cli("logs", job, "--failed")
    assert done.stdout == f"==> {job}.1 failed: exit status 1 <==\noops\n"
    assert "499 skipped tasks" in done.stderr
