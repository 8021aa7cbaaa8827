import subprocess
import sys
from pathlib import Path

import pytest

from tests.machines import need_machines


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_minute_of_faults_breaks_no_promise_on_either_store():
    need_machines()
    command = [sys.executable, "-m", "tests.soak", "--length", "1m", "--seed", "1"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as soak:
        try:
            assert soak.wait() == 0
        finally:
            soak.terminate()  # it then switches its machines off
