"""Input just past each limit of docs/reference/limits.md is refused by name, in little memory and time."""

import subprocess
import sys
from datetime import date, timedelta
from random import Random

import psutil
import pytest

from taskyard.model import limits
from tests.rig import TASKYARD
from tests.slurm.lab import Lab

CAP_BYTES = 400 * 2**20
CAPS = ["prlimit", f"--data={CAP_BYTES}", "--cpu=20"]
JOB = "1 0 -1 10 1 -1 -1 1 -1 -1 1 1 1 -1 -1 -1 -1 -1\n"
POD = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time\n"
    "p,1000,1,1,1000,,LS,Running,0,9,0\n"
)


def taskyard(line, **files):
    return [*TASKYARD, *line.split()], files


def slurm(line, **files):
    return line.split(), files


def python(call):
    """For what the kernel would not pass as arguments."""
    start = "import sys, taskyard; from taskyard.model.api import InputChunk"
    lines = f"{start}\ntry: taskyard.{call}\nexcept taskyard.BadInput as error: sys.exit(error)"
    return [sys.executable, "-c", lines], {}


def snapshot(preparation):
    return ["sh", "-c", f'git init -q && {preparation} && exec "$@" submit --snapshot true', "sh", *TASKYARD], {}


def simulate(options, trace=JOB, workers=1, gpus=1):
    cluster = f"[[workers]]\ncpus = 1\ncount = {workers}\ngpus = {gpus}\n"
    return taskyard(f"simulate trace --cluster cluster.toml {options}", **{"trace": trace, "cluster.toml": cluster})


# From the least number that is too much, to what the refusal says and the ways of asking for it. A file that is given
# as a number has that many bytes.
CASES = {
    "MAX_TASKS": lambda n: (
        "10,000,000",
        taskyard(f"submit --array 1-{n} true"),
        taskyard(f"submit --grid a=1-11 --grid b=1-{-(-n // 11)} true"),
        taskyard("submit --each items echo {}", items="ab\n" * n),
        taskyard("submit --each items --null echo {}", items="ab\0" * n),
        taskyard("submit --commands items", items="# first\n" + "ab\r\n" * n),
        taskyard("submit --table items echo {a}", items="a\n" + "ab\n" * n),
    ),
    "MAX_SPREAD": lambda n: (
        "10,000",
        taskyard(f"submit --nodes {n} true"),
        taskyard(f"submit --total-cpus {n} --parts {n} true"),
    ),
    "MAX_GRID_PARAMETERS": lambda n: ("100", taskyard(f"submit {''.join(f'--grid=a{at}=1 ' for at in range(n))}true")),
    "MAX_GRID_VALUES": lambda n: ("10,000", taskyard(f"submit --grid a={','.join('1' * n)} true")),
    "MAX_INDEX": lambda n: ("9,007,199,254,740,991", taskyard(f"submit --array {n} true")),
    "MAX_ITEM_BYTES": lambda n: (
        "64K",
        taskyard("submit --each items echo {}", items=n),
        taskyard("submit --commands items", items=n),
        taskyard("submit --table items echo {a}", items="a\n" + "x" * n),
        taskyard(f"submit --grid a={'x' * n} --grid b=1-10000000 echo {{a}}"),
    ),
    "MAX_ARGUMENT_BYTES": lambda n: (
        "128K",
        python(f"Client().submit(['echo', 'x' * {n}])"),
        python(f"Client().submit(['true'], env={{'A': 'x' * {n - 2}}})"),
    ),
    "MAX_COMMAND_BYTES": lambda n: (
        "2M",
        python(f"Client().submit(['x' * {n // 32}] * 32 + ['x' * {n % 32 - 1}], clean_env=True, cwd='/')"),
    ),
    "MAX_SCRIPT_BYTES": lambda n: (
        "4M",
        taskyard("submit --script script", script=n),
        slurm("sbatch script", script="#!/bin/sh\n".ljust(n, "x")),
    ),
    "MAX_SNAPSHOT_BYTES": lambda n: ("200M", snapshot(f"truncate -s {n} large")),
    "MAX_SNAPSHOT_FILES": lambda n: (
        "50,000",
        snapshot(f"seq -w {n} | sed 's|^|100644 {'1' * 40}\\tmany/|' | git update-index --index-info"),
    ),
    "MAX_COLLECT_PATTERNS": lambda n: ("100", taskyard(f"submit {'--collect=a ' * n}true")),
    "MAX_ENVIRONMENT_BYTES": lambda n: (
        "1M",
        taskyard("submit --requirements list.txt true", **{"list.txt": f"# {Random(0).randbytes(n).hex()}\n"}),
    ),
    # With a home that cannot exist there is no server, so no host is contacted even if the check is missing.
    "MAX_MACHINES": lambda n: (
        "200",
        (["env", "TASKYARD_HOME=/dev/null/home", *TASKYARD, "machines", "add", *(f"m{at}" for at in range(n))], {}),
    ),
    "MAX_REPLICAS": lambda n: ("1,000", taskyard(f"service start many --replicas {n} -- true")),
    "MAX_BODY_BYTES": lambda n: ("128M", taskyard("submit --each items echo {}", items=n)),
    "MAX_SELECTOR_BYTES": lambda n: ("60,000", taskyard(f"cancel {'1,' * (n // 2)}1")),
    "MAX_FILTER_VALUES": lambda n: ("500", taskyard(f"cancel {'--name=a ' * n}")),
    "MAX_NAME_LENGTH": lambda n: (
        "256",
        *(taskyard(f"submit {option}{'x' * n} true") for option in ("--name=", "--key=", "--label=a=")),
    ),
    "MAX_AMOUNT": lambda n: (
        "1,000,000,000",
        *(
            taskyard(f"submit --{option}={n} true")
            for option in ("cpus", "gpus", "resource=a", "retries", "max-running", "max-fails")
        ),
    ),
    "MAX_SIZE_BYTES": lambda n: ("1024P", taskyard(f"submit --mem {n}B true")),
    "MAX_DURATION_SECONDS": lambda n: (
        "100 years",
        taskyard(f"submit --time {n}s true"),
        taskyard(f"reserve w --until {n}s"),
        taskyard(f"reserve w --until {date.today() + timedelta(days=2, seconds=n)}"),
    ),
    "MAX_INPUT_BYTES": lambda n: (
        "1M",
        python(
            f"Client().send_input(taskyard.Client().submit(['cat'], hold=True), InputChunk(offset=0, data=bytes({n})))"
        ),
    ),
    "MAX_EXEC_BYTES": lambda n: ("512K", taskyard(f"exec 1 -- {('x' * (n // 8 - 8) + ' ') * 8}x")),
    "MAX_SCHEDULES": lambda n: (
        "1,000",
        python(
            f"Client().jobs() + [taskyard.Client().submit(['cat'], every='1w', begin='1w', clean_env=True)"
            f" for _ in range({n})]"
        ),
    ),
    "MAX_TARGETS": lambda n: ("10 targets", taskyard(f"submit {'--notify=mailto:a ' * n}true")),
    "MAX_TARGET_LENGTH": lambda n: ("2,000", taskyard(f"submit --notify={'mailto:'.ljust(n, 'a')} true")),
    "MAX_POOL_WORKERS": lambda n: ("10,000", *(taskyard(f"config set pools.p.{key} {n}") for key in ("min", "max"))),
    "MAX_POOL_WORKER_GPUS": lambda n: ("64", taskyard(f"config set pools.p.gpus {n}")),
    "MAX_MEMBER_INDEX": lambda n: ("999,999,999", slurm(f"sbatch --array={n} --wrap=true")),
    "MAX_SPELLED_OUT": lambda n: (
        "100,000",
        slurm(f"scontrol show hostnames a[1-{n}]"),
        slurm(f"scancel 1_[1-{n}]"),
    ),
    "MAX_TRACE_LINE_BYTES": lambda n: ("16M", simulate("", trace=n)),
    "MAX_SIMULATED_WORKERS": lambda n: ("100,000", simulate("", workers=n)),
    "MAX_SIMULATED_GPUS": lambda n: ("1,000,000", simulate("", gpus=n)),
    "MAX_FILL_TASKS": lambda n: ("2,000,000", simulate(f"--fill {n / 32000}", trace=POD, workers=1000, gpus=32)),
    "MAX_RESUME_NAME_LENGTH": lambda n: ("200", python(f"Executor(resume='x' * {n})")),
    "MAX_COMPARED_RUNS": lambda n: ("12", simulate(f"--compare seed={','.join(map(str, range(n)))}")),
}


@pytest.mark.parametrize("name", sorted({*CASES, *filter(str.isupper, vars(limits))}))
def test_just_past_a_limit_is_refused(name, _shared_yard, tmp_path):
    assert name in CASES, "add a case for this limit"
    psutil.Process(_shared_yard.server_pid).rlimit(psutil.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    words, *ways = CASES[name](getattr(limits, name) + 1)
    for command, files in ways:
        for file, content in files.items():
            (tmp_path / file).write_bytes(b"x" * content if isinstance(content, int) else content.encode())
        env = _shared_yard.env if command[0] == sys.executable else Lab(_shared_yard).env
        done = subprocess.run([*CAPS, *command], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        for file in files:
            (tmp_path / file).unlink()
        assert done.returncode in (1, 2) and "Traceback" not in done.stderr, done.stderr[-500:]
        assert words in done.stderr and len(done.stderr) < 400, done.stderr[:500]
    assert [job for job in _shared_yard.client.jobs() if job.name != "cat"] == []
