"""One `sbatch` allocation for each worker. The nodes see the server's Python and its folder at the same paths."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from taskyard.model.command import slurm_programs
from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.units import WHOLE
from taskyard.pools import onsite
from taskyard.pools.provider import EngineRefusal, Launch, ListedWorker, Site, last_lines, one_line, refusing

_PATIENCE_SECONDS = 30
_SBATCH_PATIENCE_SECONDS = 150  # it retries by itself for 120 s while the controller is full
_STATES: dict[str, Literal["pending", "ended", "lost"]] = {  # any other state counts as running
    **dict.fromkeys(("PENDING", "CONFIGURING"), "pending"),
    **dict.fromkeys(("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"), "ended"),
    **dict.fromkeys(("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"), "ended"),
    "NODE_FAIL": "lost",
}
_ALIVE = ("pending", "running")
# With these, sbatch makes something other than one job that squeue lists and that runs our script.
_UNUSABLE = re.compile(r"--(array|clusters?|test-only|wait|wrap)(=.*)?|-[aMW].*")
# With these, an allocation is not as long as the tasks were promised.
_OTHER_TIME = re.compile(r"--time(-min)?(=.*)?|-t.*")
# Slurm refuses some of the pool's own options beside these, by which a user asks for the same resource.
_REPLACED_BY = {
    "gres": re.compile(r"(--gpus(-per-\w+)?|-G\S*|--tres-per-task[= ]\S*gpu\S*|--gres[= ]\S*gpu\S*)(=|\s|$)"),
    "mem": re.compile(r"--mem-per-[cg]pu\b"),
    "cpus-per-task": re.compile(r"--cpus-per-gpu\b"),
}
# The server's own allocation and GPUs are not the worker's, and a filter would hide jobs that are alive.
_NOT_PASSED_ON = re.compile(
    r"(TASKYARD|SQUEUE|SCANCEL)_.*|SLURM_(?!CONF|CLUSTERS|JWT).*|SBATCH_(ARRAY_INX|CLUSTERS|WAIT)|CUDA_VISIBLE_DEVICES"
)


class Slurm:
    """The provider that runs each worker as a Slurm batch job.

    A worker's log exists from `start` until the `stop` that follows its end, and `workers` lists it for that long.
    """

    def __init__(self, site: Site, pool: Pool) -> None:
        self._prefix, self._folder, self._pool = site.prefix, Path(site.folder), pool

    def start(self, launch: Launch) -> None:
        """Submit the worker's job, unless Slurm already lists one of that name."""
        options = self._options(launch)
        if self._jobs(launch.name):
            return
        log = self._log(launch.name)
        with refusing():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            log.touch(mode=0o600)
            try:
                _run("sbatch", *options, script=_script(launch, self._pool), seconds=_SBATCH_PATIENCE_SECONDS)
            except EngineRefusal:
                log.unlink()
                raise

    def workers(self) -> list[ListedWorker]:
        """List the workers that have a live job or a log."""
        jobs = self._jobs()
        with refusing():
            logged = {log.stem for log in self._folder.glob("*.log")}
        # Slurm forgets a job some minutes after its end.
        found = {name: ListedWorker(name, "lost", "Slurm no longer lists its job") for name in logged}
        found |= {name: job for name, (_, job) in jobs.items()}
        return [self._with_log(each) for name, each in found.items() if each.state in _ALIVE or name in logged]

    def stop(self, name: str) -> None:
        """Cancel the worker's job if it is alive, and otherwise delete its log."""
        if numbers := [number for number, job in self._jobs(name).values() if job.state in _ALIVE]:
            _run("scancel", *numbers)
        else:
            with refusing():
                self._log(name).unlink(missing_ok=True)

    def _options(self, launch: Launch) -> list[str]:
        """Return the options of `sbatch` for one worker.

        Where an option is repeated, the last counts. So the user's come after our defaults, and before those that we
        rely on.
        """
        pool = self._pool
        for word in pool.sbatch_args or ():
            if _UNUSABLE.fullmatch(word):
                raise EngineRefusal(f"a pool cannot use {word}. Take it out of sbatch_args.")
            if _OTHER_TIME.fullmatch(word):
                raise EngineRefusal(f"a pool cannot use {word}. Take it out of sbatch_args, and set the pool's time.")
        wanted = {
            "cpus-per-task": math.ceil(launch.cpus / WHOLE),
            "mem": launch.mem_bytes and f"{math.ceil(launch.mem_bytes / 2**20)}M",
            "gres": launch.gpus and f"gpu:{launch.gpus}",
            "time": pool.time and math.ceil(pool.time / 60),
            "partition": pool.partition,
            "account": pool.account,
        }
        theirs = " ".join(pool.sbatch_args or ())
        for option, replacement in _REPLACED_BY.items():
            if replacement.search(theirs):
                del wanted[option]
        # A later --gres would take the place of ours, so one that names other resources gets the GPUs too.
        others = re.findall(r"--gres[= ](\S+)", theirs) if wanted.get("gres") else []
        return [
            *(f"--{option}={value}" for option, value in wanted.items() if value),
            *(pool.sbatch_args or ()),
            *(f"--gres={last},{wanted['gres']}" for last in others[-1:]),
            *("--nodes=1", "--ntasks=1", "--no-requeue", f"--job-name={self._prefix}{launch.name}"),
            *(f"--chdir={self._folder}", f"--output={str(self._log(launch.name)).replace('%', '%%')}"),
        ]

    def _jobs(self, name: str | None = None) -> dict[str, tuple[str, ListedWorker]]:
        """Return, by name, the job id and state of each worker that `squeue` lists, or only of the named one."""
        only = [f"--name={self._prefix}{name}"] if name else []
        listing = _run("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%j|%i|%T|%r", *only)
        found = {}
        for line in listing.splitlines():
            if line.startswith(self._prefix) and line.count("|") >= 3:
                worker, number, state, reason = line.removeprefix(self._prefix).split("|", 3)
                words = f"Slurm job {number} is {state}" + ("" if reason == "None" else f" ({reason})")
                found[worker] = number, ListedWorker(worker, _STATES.get(state, "running"), words)
        return found

    def _with_log(self, job: ListedWorker) -> ListedWorker:
        """Add the end of its log to a worker whose job is over, which also shows if a lost one exited cleanly."""
        lines: list[str] = []
        if job.state not in _ALIVE:
            with suppress(OSError):  # without its log, Slurm's own words must do
                lines = last_lines(self._log(job.name))
        tail = one_line(" ".join([line for line in lines if line != onsite.EXITED][-3:]), 400)
        state = "ended" if onsite.EXITED in lines else job.state
        return ListedWorker(job.name, state, f"{job.words}: {tail}" if tail else job.words)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"


def _script(launch: Launch, pool: Pool) -> str:
    """Write the job's script. It holds the join string, since others can read sbatch's command line but not this.

    A busy controller may fail to tell the time left. The worker then goes by the time that the pool asked for.
    """
    ask = f'{shlex.quote(_program("squeue"))} --noheader --jobs="$SLURM_JOB_ID" --format=%L'
    asked_for = f"0:{pool.time:.0f}" if pool.time else "UNLIMITED"
    return f"""\
#!/bin/sh
export TASKYARD_JOIN={shlex.quote(launch.join)}
{onsite.TIME_LEFT}=$({ask} || {{ sleep 2; {ask}; }}) || {onsite.TIME_LEFT}={asked_for}
export {onsite.TIME_LEFT}
{onsite.command(sys.executable, "slurm", launch.gpus, launch.worker_arguments())}
"""


def _program(name: str) -> str:
    """Return the path of one of Slurm's real commands, skipping Taskyard's own commands of the same name."""
    for folder in os.get_exec_path():
        found = shutil.which(name, path=folder) if os.path.isabs(folder) else None
        if found and not Path(found).resolve().with_name(slurm_programs.MARK).exists():
            return found
    raise EngineRefusal(f"Slurm's {name} is not on the server's PATH. Restart the server where it is.")


def _run(name: str, *arguments: str, script: str = "", seconds: float = _PATIENCE_SECONDS) -> str:
    """Run a Slurm command with `script` as its input, and return its output. Raises EngineRefusal if it fails."""
    try:
        done = subprocess.run(
            [_program(name), *arguments],
            input=script,
            env={key: value for key, value in os.environ.items() if not _NOT_PASSED_ON.fullmatch(key)},
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        said = os.fsdecode(late.stderr or b"")
        raise EngineRefusal(f"{name} did not answer in {seconds:g}s{': ' if said else ''}{said}") from None
    except OSError as error:
        raise EngineRefusal(f"cannot run {name}: {error.strerror}") from None
    if done.returncode:
        raise EngineRefusal(done.stderr or f"{name} exited with {done.returncode}")
    return done.stdout
