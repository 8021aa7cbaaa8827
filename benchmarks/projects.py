"""What it costs for a job to know its code, in a git project of 2,000 files."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.measuring import COMMAND_REPEATS, Plan, Result, expect, medians, ms
from benchmarks.peers import driver, engines, turns
from benchmarks.servers import TASKYARD, Server, running

_FILES, _FILE_BYTES, _IN_A_FOLDER = 2000, 4000, 20
_PROGRAMS = {
    "Taskyard": "import taskyard, model\nprint(taskyard.Executor(snapshot=True).submit(model.edits).result())",
    "Ray": "import ray, model\nray.init('127.0.0.1:6379', runtime_env={'working_dir': '.'})\n"
    "print(ray.get(ray.remote(lambda: __import__('model').edits()).remote()))",
}


class Project:
    """A committed project of source files, with one that is edited."""

    def __init__(self, root: Path, files: int) -> None:
        self.root, self._edits = root, count(1)
        text = random.Random(0).randbytes
        for number in range(files - 1):
            (folder := root / f"lib/part{number // _IN_A_FOLDER}").mkdir(parents=True, exist_ok=True)
            (folder / f"module{number}.py").write_text(f"# {text(_FILE_BYTES // 2).hex()}\n")
        self.edit()
        time.sleep(1)  # git reads each file again that is no older than its index
        who = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.org"]
        for command in (["init", "-q"], ["add", "-A"], [*who, "commit", "-qm", "Begin"]):
            subprocess.run(["git", *command], cwd=root, check=True)

    def edit(self) -> int:
        """Change one line, and return the number that the project now gives."""
        (self.root / "model.py").write_text(f"def edits():\n    return {(number := next(self._edits))}\n")
        return number


def _timed(command: list[str], env: dict[str, str], cwd: Path) -> tuple[float, str]:
    """Return the seconds until a command's first line, or its exit if it prints none, and that line."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            line = process.stdout.readline() if process.stdout else ""
            to_first_line = time.perf_counter() - began
        errors.seek(0)
        expect(process.returncode, 0, f"the exit status of {command[:2]} ({errors.read()[-500:]!r})")
    return to_first_line if command[0] == sys.executable else time.perf_counter() - began, line.strip()


def _stored_bytes(server: Server) -> int:
    return sum(path.stat().st_size for path in Path(server.home.store).glob("code/*/*"))


def code(plan: Plan) -> Iterator[Result]:
    """`submit` and short tasks in a git project, against the same outside one."""
    files, tasks = plan.size(_FILES) + 1, plan.size(4000)
    with running(plan.disk) as server, tempfile.TemporaryDirectory(dir=plan.disk) as folder:
        project, outside, sent = Project(Path(folder, "project"), files), Path(folder), []

        def submit(cwd: Path, *options: str) -> float:
            project.edit()
            before = _stored_bytes(server)
            seconds, job = _timed([TASKYARD, "submit", "--hold", *options, "--", "true"], server.env, cwd)
            found = server.client.show(job).code
            expect(found and found.snapshot, None if cwd == outside else bool(options), "the job's snapshot")
            if options:
                sent.append(_stored_bytes(server) - before)
            return seconds

        def sweep(cwd: Path, *options: str) -> float:
            command = [TASKYARD, "run", "--array", f"1-{tasks}", *options, "--", "true"]
            seconds, _ = _timed(command, server.env, cwd)
            server.expect_counts("last", succeeded=tasks)
            return seconds

        places = [(outside,), (project.root,), (project.root, "--snapshot")]
        usual, *ours = medians(plan.repeats * COMMAND_REPEATS, *(partial(submit, *place) for place in places))
        work = f"in a project of {files - 1:,} files, after an edit: time over outside one"
        for command, seconds, target in zip(("submit", "submit --snapshot"), ours, (1.5, 3), strict=True):
            yield Result(
                f"`{command}` {work}", seconds / usual, "at most", target, "x", f"{ms(seconds)} and {ms(usual)}"
            )
        behind = f"{max(sent[1:]) / 1024:.1f} KiB of {files * _FILE_BYTES / 1024:,.0f}"
        share = 100 * max(sent[1:]) / (files * _FILE_BYTES)
        yield Result("`submit --snapshot` after an edit: share that is sent", share, "under", 1, "%", behind)

        usual, *ours = medians(plan.repeats, *(partial(sweep, *place) for place in places))
        for how, seconds in zip(("in place", "with `--snapshot`"), ours, strict=True):
            behind = f"{tasks / seconds:,.0f} and {tasks / usual:,.0f} a second"
            yield Result(
                f"{tasks:,} `true` commands {how}: rate over usual", usual / seconds, "at least", 0.85, "x", behind
            )


def first_result(plan: Plan) -> Iterator[Result]:
    """From a program's start to its first result after an edit, against Ray's `working_dir`."""
    with tempfile.TemporaryDirectory(dir=plan.disk) as folder:
        arguments = [folder, str(plan.size(_FILES)), str(plan.repeats)]
        command = [*turns._in_a_new_network(), sys.executable, "-m", "benchmarks.projects", *arguments]
        done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
        expect(done.returncode, 0, f"the exit status of the race ({done.stderr[-500:]})")
        ours, rays = json.loads(Path(folder, "medians").read_text())
    work = f"first result from an edited project of {plan.size(_FILES):,} files: time over Ray's `working_dir`"
    yield Result(work, ours / rays, "under", 1, "x", f"{ms(ours)} and {ms(rays)}")


def _race(folder: Path, files: int, repeats: int) -> None:
    """Time both programs on clusters that are already up. This runs in a network namespace of its own."""
    driver._bring_up_loopback()
    project = Project(folder / "project", files)

    def first(name: str) -> float:
        wanted = project.edit()
        env = server.env if name == "Taskyard" else dict(os.environ)
        seconds, line = _timed([sys.executable, "-uBc", _PROGRAMS[name]], env, project.root)
        expect(line, str(wanted), f"{name}'s result")
        return seconds

    with ExitStack() as stack:
        server = stack.enter_context(running(folder))
        stack.enter_context(engines.ray(2, str(folder)))  # which confines this process's environment
        (folder / "medians").write_text(json.dumps(medians(repeats, *(partial(first, name) for name in _PROGRAMS))))


if __name__ == "__main__":
    _race(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
