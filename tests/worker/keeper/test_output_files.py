"""The files of --output and --error: where they go, and what happens when tasks share one."""

import errno
import gzip
import os

import pytest

from tests.rig import until
from tests.worker.scenes import UNTIL_GO, output_of, python

# Each of two tasks writes half a line, waits until the other has done so too, and then writes the rest.
HALVES = """
printf 'begin-{} '; touch began-{}
until [ -e began-1 ] && [ -e began-2 ]; do sleep 0.02; done
echo end-{}; printf last-{}
"""
BUFFERED = "import os; me = os.environ['TASKYARD_INDEX']\nfor n in range(20000): print(me, n, me * 30)"


@pytest.mark.parametrize("truncate", [False, True])
def test_tasks_that_share_a_file_keep_every_line_whole(shared, truncate):
    (shared.dir / "all").write_text("old\n")
    output_of(shared, shell=HALVES, array="1-6", output="all", truncate=truncate)
    expected = [line for n in range(1, 7) for line in (f"begin-{n} end-{n}", f"last-{n}")] + ["old"] * (not truncate)
    assert sorted(shared.lines("all")) == sorted(expected)


def test_buffered_output_of_many_tasks_is_not_torn(shared):
    output_of(shared, python(BUFFERED), array="1-4", output="all", unset_env=["PYTHONUNBUFFERED"])
    assert sorted(shared.lines("all")) == sorted(f"{me} {n} {me * 30}" for me in "1234" for n in range(20000))


def test_each_job_empties_a_shared_file_once_and_a_retry_does_not(shared):
    for word in ("first", "second"):
        job = shared.submit(shell=f"echo {word} {{}} >&2; [ {{}} = 1 ]", array="1-2", error="all", truncate=True)
        job.wait()
    shared.client.retry(job.id)
    job.wait()
    assert sorted(shared.lines("all")) == ["second 1", "second 2", "second 2"]
    assert os.listdir(shared.dir) == ["all"] or not has_extended_attributes(shared.dir / "all")


def has_extended_attributes(path):
    try:
        os.setxattr(path, "user.probe", b"")
    except OSError:
        return False
    return True


def test_workers_agree_on_who_empties_a_file_where_there_are_no_extended_attributes(tmp_path, monkeypatch):
    from taskyard.worker.keeper.output_files import SharedFile

    def unsupported(*arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "getxattr", unsupported)
    monkeypatch.setattr(os, "setxattr", unsupported)
    (path := tmp_path / "all").write_text("old\n")
    for job, line in ((b"1", b"a\n"), (b"2", b"b\n"), (b"1", b"c\n"), (b"2", b"d\n")):
        with open(path, "ab") as file:
            SharedFile(file.fileno(), bytes(path), has_other_writers=True).empty_once(job)
            file.write(line)
    assert path.read_text() == "b\nc\nd\n"


def test_a_file_with_one_writer_shows_an_unfinished_line_and_gets_no_newline(shared):
    job = shared.submit(shell=f"printf '\\r50%%'; {UNTIL_GO}; printf '\\r100%%'", output="own")
    until(lambda: "50%" in shared.lines("own"), "the unfinished line")
    (shared.dir / "go").touch()
    job.wait()
    assert (shared.dir / "own").read_bytes() == b"\r50%\r100%"


def test_separate_jobs_that_share_a_file_keep_their_lines_whole(shared):
    start = "touch up-{}; until [ -e up-1 ] && [ -e up-2 ]; do sleep 0.02; done"
    jobs = [shared.submit(shell=(start + HALVES).replace("{}", n), output="all") for n in "12"]
    assert [job.wait() for job in jobs] == ["succeeded"] * 2
    assert sorted(shared.lines("all")) == ["begin-1 end-1", "begin-2 end-2", "last-1", "last-2"]


def test_a_tilde_stands_for_the_home_folder(shared):
    home = shared.dir / "my {job} home"
    paths = ["--output", "~/logs/a.txt", "--error=~/logs/b.txt"]
    shared.cli("run", *paths, "--shell", "echo out; echo err >&2", env={"HOME": str(home)})
    assert os.listdir(shared.dir) == [home.name]
    assert [(home / "logs" / name).read_text() for name in ("a.txt", "b.txt")] == ["out\n", "err\n"]


def test_binary_output_that_tasks_append_in_turn_is_not_changed(shared):
    output_of(shared, shell="echo {} | gzip", array="1-3", max_running=1, output="all.gz")
    assert gzip.decompress((shared.dir / "all.gz").read_bytes()) == b"1\n2\n3\n"
