import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.rig import needs

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_cpythons_own_executor_tests_pass(bare, tmp_path):
    places = Path(sysconfig.get_path("stdlib"), "test"), Path(f"/usr/lib/python{_VERSION}/test")
    installed = [place for place in places if any(place.glob("test_concurrent_futures*"))]
    needs(installed, f"libpython{_VERSION}-testsuite")
    (tmp_path / "test").symlink_to(installed[0])
    bare.rig.add_worker("w", "--cpus", 5, "--gpus", "none")  # the suite counts on five calls at once

    program = [sys.executable, Path(__file__).with_name("cpython_suite.py")]
    done = subprocess.run(program, env=bare.rig.env | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    ran = int(done.stdout.splitlines()[-1])
    assert ran == 25 if _VERSION == "3.11" else ran >= 25
