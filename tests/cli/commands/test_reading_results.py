"""`--tag`, `logs` of several jobs, the command in `show`, the columns of `ls`, and `--csv`."""

import csv
import subprocess
import sys

import pytest

from taskyard.cli.csv_output import _parameter_heads, cell
from taskyard.cli.foreground.tagging import Tagger
from taskyard.model.api import Piece
from tests.rig import until

WAIT_FOR_GO = "import os, time; print('early')\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('late', end='')"


def test_a_tag_starts_each_whole_line_however_the_pieces_fall():
    def tagged(tagger, *writes):
        pieces = [Piece(index, 1, "stdout", data, item) for index, item, data in writes]
        return b"".join(each.data for each in [*(line for p in pieces for line in tagger.lines(p)), *tagger.rest()])

    writes = (0, "a\n", b"one\n\ntw"), (1, None, b"other\n"), (0, "a\n", b"o\nend")
    assert tagged(Tagger(7, interleaved=True), *writes) == b"a\\n\tone\na\\n\t\n7.1\tother\na\\n\ttwo\na\\n\tend\n"
    assert tagged(Tagger(7, interleaved=False), (0, "a", b"x"), (1, "b", b"y\n")) == b"a\tx\nb\ty\n"


@pytest.mark.parametrize(
    ("value", "text"),
    [("=1+1", "'=1+1"), (" @x", "' @x"), ("-1+2", "'-1+2"), ("a;=b", "a;'=b"), ("-1e-3", "-1e-3"), ("a-b", "a-b")],
)
def test_a_spreadsheet_calculates_no_cell(value, text):
    assert cell(value) == text


def test_a_cell_may_be_long_or_have_stray_bytes_and_no_heading_is_repeated():
    assert cell('a\t\n "=b;\t') == "a\t'\n' \"=b;\t"
    assert (cell("\tx"), cell("\t=x"), cell("caf\udce9")) == ("'\tx", "'\t'=x", "caf\\xe9")
    for long in ("9" * 1_000_000 + "x", "a" + "\t" * 1_000_000):  # which would take hours in quadratic time
        assert cell(long) == long
    assert _parameter_heads(["state", "parameter_state"]) == ["parameter_parameter_state", "parameter_state"]


def test_a_grid_is_tagged_shown_and_exported(shared):
    grid = "--grid", "state==x,a b", "--grid", "n=1-2"
    ran = shared.cli("run", "--tag", "-k", *grid, "--shell", "echo {state}; printf {n}; [ {n} = 1 ]", status=1)
    assert ran.stdout.splitlines()[:3] == ["state==x n=1\t=x", "state==x n=1\t1", "state==x n=2\t=x"]
    assert shared.cli("logs", "last", "--tag").stdout == ran.stdout
    rows = csv.DictReader(shared.cli("show", "last", "--csv").stdout.splitlines())
    assert [(row["parameter_state"], row["n"], row["state"], row["exit_code"]) for row in rows] == [
        ("'=x", "1", "succeeded", "0"),
        ("'=x", "2", "failed", "1"),
        ("a b", "1", "succeeded", "0"),
        ("a b", "2", "failed", "1"),
    ]
    (usage,) = csv.DictReader(shared.cli("usage", "--csv").stdout.splitlines())
    assert int(usage["attempts"]) >= 4


def test_a_batch_reaches_its_task_whole(shared):
    job = shared.submit(shell="printf '<%s>' {}; echo \"$TASKYARD_ITEM\"", each=["a b", "*", "c"], batch=2)
    numbers = shared.submit(["echo", "{}", "it's"], array="1-600", batch=2, hold=True)
    job.wait()
    assert job.logs() == b"<a b><*>a b\n*\n<c>c\n"
    assert "  command    echo 599 600 'it'\\''s'\n" in shared.cli("show", numbers.task(299)).stdout


def test_several_jobs_are_followed_while_python_prints(shared):
    first = shared.submit([sys.executable, "-c", WAIT_FOR_GO], name="step-1", time="1h")
    second = shared.submit(["echo", "{}"], name="step-2", each=["x"], after=first)
    with shared.spawn("logs", "-f", "--tag", "--name", "step-*", stdout=subprocess.PIPE, text=True) as following:
        try:
            until(lambda: first.logs() == b"early\n", "the print of a running task")
            assert following.stdout.readline() == f"{first}.0\tearly\n"
            head, running, _ = map(str.split, shared.cli("ls", first, second).stdout.splitlines())
            (host,) = shared.client.jobs(first)[0].hosts
            assert (head[5:7], running[5:7]) == (["LIMIT", "HOST"], ["1h", host])
            (row,) = csv.DictReader(shared.cli("ls", first, "--csv").stdout.splitlines())
            assert (row["name"], row["time_limit"], row["hosts"]) == ("step-1", "3600", host)
        finally:
            (shared.dir / "go").touch()
        assert following.stdout.read() == f"{first}.0\tlate\n{second}.0 x\tx\n"
    both = shared.cli("logs", first, second.task(0)).stdout
    assert both == f"==> {first} (step-1) <==\nearly\nlate\n==> {second}.0 (step-2) <==\nx\n"
