"""The benchmarks still run, at a size at which their figures mean nothing."""

import os

import pytest

from benchmarks.measuring import Plan, WrongOutcome
from benchmarks.rows import ROWS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "results"),
    [("throughput", 1), ("slurm", 2), ("calls", 2), ("map_memory", 1), ("pages", 1), ("open_pages", 1)],
)
def test_a_benchmark_checks_its_work_and_gives_figures(name, results, tmp_path):
    assert [result.value > 0 for result in ROWS[name](Plan(0.005, 1, tmp_path))] == [True] * results


def test_ray_is_not_started_where_no_network_namespace_can_be_made(tmp_path, monkeypatch):
    for program in ("unshare", "ip"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "[$*]" >> {tmp_path}/asked; echo not permitted >&2; exit 1\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    with pytest.raises(WrongOutcome, match=r"Ray was not started: .*\(not permitted\)"):
        list(ROWS["round_trip"](Plan(0.005, 1, tmp_path)))
    assert (tmp_path / "asked").read_text() in ("[-n true]\n", "[-rn true]\n")
