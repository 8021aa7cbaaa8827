"""The source of earlier releases, from the clone's history."""

import compileall
import io
import subprocess
import tarfile
from pathlib import Path

import taskyard
from tests.rig import needs

ROOT = Path(__file__).parent.parent
RELEASES = {"0.1.0": "256db06"}


def check_out(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    needs(archive.returncode == 0, f"a clone with commit {commit} in its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


class Installation:
    """An earlier release in a folder for PYTHONPATH, which is quicker to make than one by pip."""

    def __init__(self, release, folder):
        self.path = check_out(RELEASES[release], folder) / "src"
        compileall.compile_dir(self.path, quiet=2)

    def upgrade(self):
        """Put the present code in its place."""
        (self.path / "taskyard").rename(self.path.parent / "replaced")
        (self.path / "taskyard").symlink_to(Path(taskyard.__file__).parent)
