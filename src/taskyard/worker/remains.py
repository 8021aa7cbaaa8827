"""Kill the tasks that a dead worker has left, and delete its folder: `python -m taskyard.worker.remains DIR`."""

import os
import shutil
import sys

from taskyard.worker.disk import recovery
from taskyard.worker.disk.journal import Journal
from taskyard.worker.host import tree


def clear(folder: str) -> None:
    """Kill the processes of the attempts that this folder's journal shows as running, and delete the folder."""
    recovery.kill_unended(Journal(os.path.join(folder, "journal"), tree.boot_id()))
    shutil.rmtree(folder)


if __name__ == "__main__":
    clear(sys.argv[1])
