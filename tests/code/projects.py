"""A small git project, from which a rig submits."""

import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from tests.rig import needs

PYTHON = sys.executable
TRAIN = "import model\nprint(model.NAME)\n"


class Project:
    """It has `train.py`, which prints the NAME in `model.py`, and git ignores `data/`."""

    def __init__(self, rig, root):
        needs(shutil.which("git"), "git")
        self.rig, self.client, self.root = rig, rig.client, Path(root)
        self.write({"train.py": TRAIN, "model.py": "NAME = 'first'\n", ".gitignore": "data/\n__pycache__/\n"})
        self.git("init", "-q")
        self.commit()
        rig.dir, rig.env["PWD"] = self.root, str(self.root)
        rig.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Python itself misses an edit of the same size within a second

    def git(self, *arguments, input=None, cwd=None):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "protocol.file.allow=always"]
        command = ["git", *who, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd or self.root, input=input, check=True, capture_output=True).stdout

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "Change it")
        return self.git("rev-parse", "HEAD").decode().strip()

    def write(self, files):
        for name, content in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())

    def name_model(self, name):
        self.write({"model.py": f"NAME = {name!r}\n"})

    def read(self, name):
        return (self.root / name).read_text()

    def submit(self, command=None, *, folder="", **options):
        """Submit through the Python client, as if the project or one of its folders were the current directory."""
        from taskyard.client.submission.specs import job_spec

        options["env"] = {"TASKYARD_HOME": self.rig.home.path, "PYTHONDONTWRITEBYTECODE": "1"} | options.get("env", {})
        spec = job_spec(command, {"on": "here", "cwd": self.root / folder} | options)
        spec.cwd_given = "cwd" in options
        return self.client.submit_spec(spec)

    def train(self, **options):
        return self.submit([PYTHON, "train.py"], **options)

    def stored_bytes(self):
        return sum(path.stat().st_size for path in Path(self.rig.home.store).glob("code/*/*"))


def printed(job):
    """The words that a job printed, once it has succeeded."""
    assert job.wait(60) == "succeeded", (job.logs("stderr"), job.show().tasks[0].attempts)
    return job.logs().decode().split()


def detail(job):
    job.wait(60)
    return job.show().tasks[0].attempts[-1].detail
