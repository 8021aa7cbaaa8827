"""Output on its way from a task to the server, or to the file that --output names."""

import os
import subprocess

import pytest

from tests.rig import kill, until
from tests.worker.scenes import UNTIL_GO, add_worker_on_small_disk, last_attempt, output_of, pids_of, reasons


def test_bytes_come_back_the_same_though_a_character_is_split_between_writes(shared):
    job = shared.submit(shell=rf"printf '\200\0\302'; {UNTIL_GO}; printf '\251'")
    until(lambda: job.logs() == b"\200\0\302")
    (shared.dir / "go").touch()
    job.wait()
    assert shared.cli("logs", job, text=False).stdout == b"\200\0\302\251"


def test_opening_dev_stderr_or_dev_stdout_loses_nothing(shared):
    script = "echo a >&2; echo b > /dev/stderr; echo c >&2; echo d; echo e > /dev/stdout; echo f"
    job = shared.submit(shell=script)
    job.wait()
    assert (job.logs("stderr"), job.logs()) == (b"a\nb\nc\n", b"d\ne\nf\n")
    output_of(shared, shell=script, output="out")
    assert shared.lines("out") == list("abcdef")


def test_large_output_on_both_streams_is_whole_and_leaves_the_spool(shared):
    data = os.urandom(20_000_000)
    (shared.dir / "data").write_bytes(data)
    job = shared.submit(shell="cat data >&2 & cat data; wait")
    job.wait()
    assert (job.logs() == data, job.logs("stderr") == data) == (True, True)
    until(lambda: not os.listdir(shared.home.file("workers", "w", "spool")), "an empty spool")


def test_output_is_appended_to_the_named_file_whose_folder_is_made(shared):
    job = shared.submit(shell="echo out {}; echo err >&2; false", array="3,5", output="logs/{job}/{index}.txt")
    job.wait()
    job.retry()
    job.wait()
    assert shared.lines(f"logs/{job}/5.txt") == ["out 5", "err"] * 2
    assert (job.logs(), job.logs("stderr")) == (b"", b"")


def test_output_none_keeps_nothing(shared):
    assert output_of(shared, shell="head -c 5000000 /dev/zero && echo x >&2", output="none") == b""
    assert os.listdir(shared.dir) == []


@pytest.mark.parametrize("path", ["file/out", "folder", "unread-pipe"])
def test_a_task_does_not_run_if_its_output_cannot_be_opened(shared, path):
    (shared.dir / "file").touch()
    (shared.dir / "folder").mkdir()
    os.mkfifo(shared.dir / "unread-pipe")
    job = shared.submit(["touch", "ran"], output=path)
    assert job.wait() == "failed"
    assert "cannot write the output to" in last_attempt(job).detail and path in last_attempt(job).detail
    assert not (shared.dir / "ran").exists()


def test_a_time_limit_holds_while_the_reader_of_the_output_stalls(shared):
    os.mkfifo(shared.dir / "pipe")
    with open(os.open(shared.dir / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert shared.submit(["yes"], output="pipe", time="1s").wait(30) == "timed-out"
        assert reader.read(4) == b"y\ny\n"


def test_output_that_is_about_to_fill_the_spools_disk_stops_the_attempt_and_is_kept_whole(server):
    add_worker_on_small_disk(server, server.home.file("workers"), "16M")
    bystander = server.submit(shell="until [ -e finish ]; do sleep 0.05; done; echo fine")
    job = server.submit(shell=f"echo $$ >> pids; {UNTIL_GO}; seq 100000000")
    (pid,) = pids_of(server)
    server.wait_for(bystander, "running")
    kill(server.server_pid)  # or it would take the output away as fast as it comes
    (server.dir / "go").touch()
    until(lambda: not os.path.exists(f"/proc/{pid}"), "the task to be stopped")
    server.start(worker=False)
    assert job.wait() == "failed"
    assert last_attempt(job).cause == "disk-full" and "about to fill the disk" in last_attempt(job).detail
    kept = job.logs()
    assert len(kept) > 8 * 2**20
    assert subprocess.check_output(["seq", "3000000"]).startswith(kept)
    (server.dir / "finish").touch()
    assert (bystander.wait(), bystander.logs()) == ("succeeded", b"fine\n")


@pytest.mark.parametrize(
    ("script", "said"),
    [("yes", "about to fill the disk"), ("cat /dev/zero 2>&- > disk/filler; echo last words", "No space left")],
    ids=["the output fills it", "it is full already"],
)
def test_output_that_its_file_has_no_space_for_fails_the_task(server, script, said):
    add_worker_on_small_disk(server, server.dir / "disk", "16M")
    job = server.submit(shell=script, output="disk/out")
    assert job.wait() == "failed"
    assert last_attempt(job).cause == "disk-full" and said in last_attempt(job).detail


def test_a_worker_whose_disk_is_full_takes_nothing_until_it_has_space_again(server):
    folder = server.home.file("workers")
    worker = add_worker_on_small_disk(server, folder, "4M")
    server.submit(shell=f"cat /dev/zero 2>&- > '{folder}/filler'").wait()
    job = server.submit(shell="echo {} >> ran", array="1-200", rerun="never")
    until(lambda: "disk-pressure" in reasons(job))
    os.unlink(f"/proc/{worker.pid}/root{folder}/filler")
    assert job.wait() == "succeeded"
    assert sorted(map(int, server.lines("ran"))) == list(range(1, 201))


def test_output_that_finds_the_spools_disk_full_leaves_no_file(server):
    spool = server.home.file("workers", "w", "spool")
    worker = add_worker_on_small_disk(server, server.home.file("workers"), "8M")
    job = server.submit(shell=f"cat /dev/zero > {spool}/../filler 2> /dev/null; echo lost; sleep 60")
    assert (job.wait(60), last_attempt(job).cause) == ("failed", "disk-full")
    until(lambda: not os.listdir(f"/proc/{worker.pid}/root{spool}"), "the spool to be empty")
