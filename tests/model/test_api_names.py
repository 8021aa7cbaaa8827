"""`taskyard.model.api` loads its subjects when their names are used."""

import subprocess
import sys

PROGRAM = """
import sys
from taskyard.model.api import Submitted
assert "taskyard.model.api.cluster" not in sys.modules
from taskyard.model.api import *
print(OutputQuery.__name__, ServerStatus.__name__, "WorkerView" in dir(sys.modules["taskyard.model.api"]))
"""


def test_every_name_can_be_listed_and_imported_although_few_are_loaded_at_first():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "OutputQuery ServerStatus True\n"
