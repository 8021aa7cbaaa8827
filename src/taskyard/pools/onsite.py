"""What a Ray job or a Slurm allocation runs: `python -m taskyard.pools.onsite ENGINE GPU-COUNT WORKER-OPTIONS...`.

It tells the worker what only this machine knows, and gives it a folder that goes when the worker does.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile

JOIN_KEY = "taskyard_join"  # in a Ray job's metadata
TIME_LEFT = "TASKYARD_TIME_LEFT"  # the variable in which a Slurm script puts what squeue says
EXITED = "taskyard-worker-exited"  # ends a Slurm job's log once no task is left, for when Slurm has forgotten the job
_RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def command(python: str, engine: str, gpu_count: int, worker_arguments: list[str]) -> str:
    """Return the shell command that runs this module, and so a worker, on one of the engine's machines."""
    return shlex.join(["exec", python, "-P", "-m", "taskyard.pools.onsite", engine, str(gpu_count), *worker_arguments])


def seconds_left(text: str) -> int | None:
    """Parse squeue's [DAYS-][HOURS:]MINUTES:SECONDS. Return None for anything else, such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return None
    return sum(int(count or 0) * unit for count, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _gpu_arguments(count: int) -> list[str]:
    """Return the worker's GPU options, or exit if the engine has not said which GPUs are ours.

    A worker that is told nothing would take every GPU of the machine, even those of other jobs.
    """
    if not count:
        return ["--gpus=none"]
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        sys.exit("error: the pool asks for GPUs, and the engine named none in CUDA_VISIBLE_DEVICES.")
    return []


def _run(arguments: list[str]) -> int:
    """Run a worker in a temporary home, forward signals to it, and return its exit status."""
    with tempfile.TemporaryDirectory(prefix="taskyard-", ignore_cleanup_errors=True) as home:
        os.environ["TASKYARD_HOME"] = home
        # Environments and snapshots outlast the worker, for the next one on this machine.
        os.environ.setdefault("TASKYARD_CACHE", f"{tempfile.gettempdir()}/taskyard.cache.{os.geteuid()}")
        # In this process group, so that whatever kills the group reaches the supervisor. Its agent has a session of
        # its own, and then ends the tasks.
        worker = subprocess.Popen([sys.executable, "-P", "-m", "taskyard", "worker", *arguments])
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda received, _: worker.send_signal(received))
        return worker.wait()


def _under_slurm() -> list[str]:
    """Return the worker's options under Slurm: its lifetime is the time that the allocation has left."""
    seconds = seconds_left(os.environ.pop(TIME_LEFT))
    return [] if seconds is None else [f"--lifetime={max(seconds, 1)}s"]


def _under_ray() -> list[str]:
    """Take the join string out of the Ray job's metadata, set up PATH, and return the worker's options."""
    job = json.loads(os.environ[_RAY_JOB])
    os.environ["TASKYARD_JOIN"] = job["metadata"].pop(JOIN_KEY)
    os.environ[_RAY_JOB] = json.dumps(job)  # tasks inherit it
    # Ray installs with `pip --target`, which leaves the `taskyard` command beside the package.
    packages = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    os.environ["PATH"] += os.pathsep + os.path.join(packages, "bin")
    return ["--no-shared-files"]


def main() -> None:
    """Run a worker under the engine that the arguments name, and exit with its status."""
    engine, gpu_count, *arguments = sys.argv[1:]
    of_the_engine = {"slurm": _under_slurm, "ray": _under_ray}[engine]()
    status = _run([*arguments, *_gpu_arguments(int(gpu_count)), *of_the_engine])
    if engine == "slurm" and status >= 0:  # a supervisor that was killed may have left tasks behind
        print(EXITED)
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
