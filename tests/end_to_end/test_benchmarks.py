"""The benchmarks still run, at a size at which their figures mean nothing."""

import os
import re
from pathlib import Path

import pytest

from benchmarks.measuring import Plan, WrongOutcome
from benchmarks.peers import charts
from benchmarks.peers.driver import measure
from benchmarks.peers.ways import Ways
from benchmarks.rows import ROWS
from tests.rig import needs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "results"),
    [
        ("slurm", 2),
        ("submit_rate", 1),
        ("map_memory", 1),
        ("graph_size", 2),
        ("pages", 1),
        ("open_pages", 1),
        ("forecasts", 2),
        ("variety", 3),
        ("code", 5),
        ("placement", 5),
        ("large_output", 2),
        ("large_input", 1),
        ("failed_logs", 1),
        ("interactive", 2),
        ("history", 5),
        ("fetch", 1),
        ("chains", 2),
        ("nodes", 1),
        ("webhooks", 2),
    ],
)
def test_a_benchmark_checks_its_work_and_gives_figures(name, results, tmp_path):
    assert [result.value > 0 for result in ROWS[name](Plan(0.005, 1, tmp_path))] == [True] * results


@pytest.mark.slow
def test_the_benchmark_of_postgresql_checks_its_work_and_gives_figures(tmp_path):
    needs(any(Path("/usr/lib/postgresql").glob("*/bin/initdb")), "Debian's postgresql")
    assert [result.value > 0 for result in ROWS["postgresql"](Plan(0.005, 1, tmp_path))] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["throughput", "map_rate", "round_trip", "cold_start", "sleeps"])
def test_a_race_checks_its_work_and_gives_a_table(name, tmp_path):
    needs(os.geteuid() == 0, "root, for a network namespace")
    race, *_ = ROWS[name](Plan(0.005, 1, tmp_path, peers=("ProcessPool",)))

    assert [len(samples) for samples in race.samples.values()] == [1, 1]
    assert re.findall(r"^\| (\w+) \| [\d,.]+ \(", charts.table([race]), re.MULTILINE) == ["Taskyard", "ProcessPool"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "results"), [("arrays", 5), ("futures", 1), ("remote", 8), ("printing", 3)])
def test_a_race_with_values_checks_its_work_and_gives_figures(name, results, tmp_path):
    needs(os.geteuid() == 0, "root, for a network namespace")
    assert [each.value > 0 for each in ROWS[name](Plan(0.005, 1, tmp_path, peers=("ProcessPool",)))] == [True] * results


def test_a_contestant_with_a_wrong_result_gets_no_figure():
    wrong = Ways(lambda command, count: count - 1, lambda count: range(count), lambda number: number)
    for work in ("true", "sleep", "map", "call", "first"):
        with pytest.raises(WrongOutcome, match="are right"):
            measure(wrong, work, 3)


def test_no_peer_is_started_where_no_network_namespace_can_be_made(tmp_path, monkeypatch):
    for program in ("unshare", "ip"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "[$*]" >> {tmp_path}/asked; echo not permitted >&2; exit 1\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    with pytest.raises(WrongOutcome, match=r"nothing was started: .*\(not permitted\)"):
        list(ROWS["round_trip"](Plan(0.005, 1, tmp_path)))
    assert (tmp_path / "asked").read_text() in ("[-n true]\n", "[-rn true]\n")
