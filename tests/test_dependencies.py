"""Taskyard works with the lowest versions that it declares. `make test-lowest` runs many more tests on them."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]

CALL = """
import taskyard, websockets
with taskyard.Executor() as pool:
    print(pool.submit(pow, 2, 5).result(), websockets.__file__)
"""


@pytest.mark.slow
def test_a_worker_and_a_call_work_with_the_lowest_websockets(rig, tmp_path):
    (declared,) = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "websockets"]
    (lowest,) = [bound.version for bound in declared.specifier if bound.operator == ">="]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "lowest"]
    subprocess.run([*install, f"websockets=={lowest}"], check=True)
    rig.env["PYTHONPATH"] = str(tmp_path / "lowest")
    rig.start(worker=False, max_memory_percent=100).add_worker("w", "--cpus", 1, "--gpus", "none")
    done = subprocess.run([sys.executable, "-c", CALL], env=rig.env, cwd=rig.dir, capture_output=True, text=True)
    assert done.stdout.startswith(f"32 {tmp_path}/lowest/"), done.stderr
