"""The source of earlier releases, from the clone's history."""

import io
import subprocess
import tarfile
from pathlib import Path

from tests.rig import needs

ROOT = Path(__file__).parent.parent
RELEASES = {"0.1.0": "256db06"}


def check_out(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    needs(archive.returncode == 0, f"a clone with commit {commit} in its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
