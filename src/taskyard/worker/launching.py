"""Start one task's first process, from inside a keeper."""

import errno
import os
import signal
import subprocess
import sys
from functools import partial

from msgspec import msgpack

from taskyard.home import TASK_HOME_VARIABLE
from taskyard.model import marks, slurm_programs
from taskyard.model.recipe import ITEM, SCRIPT_VARIABLE, Recipe
from taskyard.model.text import from_bytes, printable
from taskyard.model.units import WHOLE, amount
from taskyard.model.wire import Peers
from taskyard.worker.accounts import Account
from taskyard.worker.keeper_wire import MARKER_VARIABLE, Launch
from taskyard.worker.options import WorkerOptions
from taskyard.worker.script import PREFIX, ScriptFile

_RUNNER = "import sys; sys.path[:] = sys.argv[2:] or sys.path; import taskyard.worker.runner as r; r.main(sys.argv[1])"
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
# All that other accounts get of root's environment, which may hold secrets.
_PUBLIC_VARIABLES = (b"PATH", b"LANG", b"LC_ALL", b"LC_CTYPE", b"TZ", b"LD_LIBRARY_PATH", b"PYTHONPATH")
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class LaunchError(Exception):
    def __init__(self, problem: str, path: bytes, number: int | None, hint: str = "") -> None:
        self.exit_code = 127 if number in (errno.ENOENT, errno.ENOTDIR) else 126
        self.detail = f"{problem} {printable(from_bytes(path))[:500]}: {hint or os.strerror(number or 0)}"


class Launcher:
    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._decode = msgpack.Decoder(Recipe).decode
        self._inherited: dict[bytes, bytes] = {}
        self._environment: dict[bytes, bytes] = {}
        self._home_variables: dict[bytes, bytes] = {}
        self._folders: list[bytes] = []
        self._supplied: list[bytes] = []  # folders that go before those, for this attempt
        self.recipe = Recipe(words=[], cwd=b"/", umask=0)
        self.script = ScriptFile()
        self._own = {name: value for name, value in os.environb.items() if name != b"TASKYARD_JOIN"}
        self.account: Account | None = None
        self._locker: int | None = None

    def serve(self, account: Account, locker: int) -> None:
        """The keeper has become this account. Its runners reach their files through the descriptor `locker`."""
        self.account, self._locker = account, locker
        self._own = {name: self._own[name] for name in _PUBLIC_VARIABLES if name in self._own}

    def prepare(self, launch: Launch) -> None:
        """Also enters the task's directory, and takes on its umask."""
        if launch.recipe:
            self.recipe = self._decode(launch.recipe)
            self._adapt(self.recipe)
            self._inherited = dict(self.recipe.env)
            self._home_variables = self._choose_home()
            self._folders = self._inherited.get(b"PATH", _DEFAULT_PATH).split(b":")
        try:
            if self.recipe.script is not None:
                self.script.write(self.recipe.script)
            self._supplied = [self.script.add_programs(slurm_programs.files())] if self._lacks_sbatch() else []
        except OSError as error:
            raise LaunchError("cannot write the script to", b"/tmp", error.errno) from None
        self._environment = self._inherited | self._variables(launch)
        if self._supplied:
            self._environment[b"PATH"] = b":".join(self._supplied + self._folders)
        os.umask(self.recipe.umask)
        try:
            os.chdir(self.recipe.cwd)
        except OSError as error:
            raise LaunchError("cannot enter the directory", self.recipe.cwd, error.errno) from None

    def _choose_home(self) -> dict[bytes, bytes]:
        """Return the task's TASKYARD_HOME, and the home in which its commands talk to the server that runs it.

        The two differ if the job was submitted with `--env TASKYARD_HOME=...`.
        """
        workers = os.fsencode(os.path.dirname(self._options.socket) or self._options.home)
        if b"TASKYARD_HOME" in self.recipe.given_variables:
            return {TASK_HOME_VARIABLE.encode(): workers}
        if b"TASKYARD_HOME" in self._inherited or self.account:
            return {TASK_HOME_VARIABLE.encode(): self._inherited.get(b"TASKYARD_HOME", b"")}
        return {b"TASKYARD_HOME": workers, TASK_HOME_VARIABLE.encode(): workers}

    def _lacks_sbatch(self) -> bool:
        """The submitter's folder of Slurm's commands may be out of reach, or be another attempt's and soon gone."""
        if slurm_programs.JOB_VARIABLE.encode() not in self.recipe.task_variables:
            return False
        folder = self._folders[0]
        return folder.startswith(PREFIX) or not os.access(folder + b"/" + slurm_programs.MARK.encode(), os.R_OK)

    def _adapt(self, recipe: Recipe) -> None:
        """Make the command of a runner, and swap in this worker's surroundings if it lacks the submitter's files."""
        options = self._options
        if not options.shared_files:
            recipe.env = [*self._own.items(), *(pair for pair in recipe.env if pair[0] in recipe.given_variables)]
            recipe.cwd = recipe.cwd if recipe.cwd_given else os.fsencode(options.directory)
        if account := self.account:
            identity = {b"HOME": account.home, b"USER": account.name.encode(), b"LOGNAME": account.name.encode()}
            recipe.env = [*recipe.env, *(pair for pair in identity.items() if pair[0] not in recipe.given_variables)]
        if python := recipe.python:
            folder = options.file() if self._locker is None else f"/proc/self/fd/{self._locker}"
            executable, path = (python.executable, python.path) if options.shared_files else (sys.executable, [])
            recipe.words = [[os.fsencode(word)] for word in (executable, "-u", "-P", "-c", _RUNNER, folder, *path)]

    def _variables(self, launch: Launch) -> dict[bytes, bytes]:
        recipe = self.recipe
        variables = {
            b"TASKYARD_JOB_ID": b"%d" % launch.job,
            b"TASKYARD_INDEX": b"%d" % launch.index,
            b"TASKYARD_ITEM": recipe.value(ITEM, launch.index, launch.item),
            b"TASKYARD_ATTEMPT": b"%d" % launch.number,
            b"TASKYARD_WORKER": (self._options.name or "").encode(),
            b"TASKYARD_CPUS": str(amount(launch.cpus)).encode(),
            b"CUDA_VISIBLE_DEVICES": ",".join(launch.gpus).encode(),
            b"TASKYARD_SERVER": launch.server,
            b"PWD": recipe.cwd,
            MARKER_VARIABLE: launch.marker.encode(),
        }
        if launch.gpus and launch.gpu_order:
            variables[b"CUDA_DEVICE_ORDER"] = launch.gpu_order.encode()
        if b"OMP_NUM_THREADS" not in self._inherited:
            # The second tells a submission from inside the task that the first was not the user's choice.
            variables[b"OMP_NUM_THREADS"] = variables[b"TASKYARD_THREADS"] = b"%d" % max(launch.cpus // WHOLE, 1)
        variables |= self._home_variables
        if recipe.script is not None:
            variables[SCRIPT_VARIABLE.encode()] = self.script.path
        if launch.peers:
            variables |= _peer_variables(launch, launch.peers)
        for name, field in recipe.shell_variables.items():
            variables[name.encode()] = recipe.value(field, launch.index, launch.item)
        for key, text in recipe.task_variables.items():
            if value := self._filled(text, launch):
                variables[key] = value
        return variables

    def _filled(self, text: bytes, launch: Launch) -> bytes:
        values = {
            b"job": b"%d" % launch.job,
            b"index": b"%d" % launch.index,
            b"restarts": b"%d" % (launch.number - 1) if launch.number > 1 else b"",
            b"host": launch.host.encode(),
            b"hosts": (",".join(launch.peers.hosts) if launch.peers else launch.host).encode(),
            b"worker": (self._options.name or "").encode(),
            b"cpus": str(amount(launch.cpus)).encode(),
            b"gpus": ",".join(launch.gpus).encode(),
            b"brace": b"{",
        }
        return marks.filled(text, values)

    def open_file(self, pattern: bytes, launch: Launch) -> int:
        """The file of `--output` or `--error`."""
        path = self._filled(pattern, launch)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_TRUNC * self.recipe.truncate
        try:
            os.makedirs(os.path.dirname(path) or b".", exist_ok=True)
            # Without O_NONBLOCK, a named pipe that nobody reads would hang the keeper.
            return os.open(path, flags | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise LaunchError("cannot write the output to", path, error.errno) from None

    def spawn(self, launch: Launch, stdin: int, stdout: int, stderr: int) -> int:
        argv = self.recipe.argv(launch.index, launch.item)
        if self.recipe.script is not None:
            argv[:0] = self.script.command(self.recipe.script)
        program = self._find(argv[0])
        try:
            try:
                return self._start(program, argv, stdin, stdout, stderr)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                return self._start(b"/bin/sh", [b"sh", program, *argv[1:]], stdin, stdout, stderr)
        except OSError as error:
            interpreter_missing = error.errno == errno.ENOENT and os.path.exists(program)
            hint = "its interpreter is missing, or its #! line ends in CRLF" if interpreter_missing else ""
            raise LaunchError("cannot run", program, error.errno, hint) from None

    def _start(self, program: bytes, argv: list[bytes], *streams: int) -> int:
        """`posix_spawn` is the quicker, but can neither take a terminal nor, everywhere, pass a descriptor as it is."""
        stdin, stdout, stderr = streams
        start = partial(subprocess.Popen, argv, executable=program, env=self._environment)
        if self.recipe.pty:
            process = start(preexec_fn=lambda: os.login_tty(stdin), pass_fds=[stdin])
        elif self.recipe.python and self._locker is not None:
            process = start(stdin=stdin, stdout=stdout, stderr=stderr, pass_fds=[self._locker], process_group=0)
        else:
            moves = [(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(streams)]
            return os.posix_spawn(
                program, argv, self._environment, file_actions=moves, setpgroup=0, setsigdef=_IGNORED_BY_PYTHON
            )
        process.returncode = 0  # the keeper reaps it, with all the rest of its tree
        return process.pid

    def _find(self, name: bytes) -> bytes:
        if b"/" in name:
            return name
        for mode in (os.X_OK, os.F_OK):  # one that cannot be run is named in the error
            for folder in self._supplied + self._folders:
                if os.access(path := (folder or b".") + b"/" + name, mode) and not os.path.isdir(path):
                    return path
        raise LaunchError("cannot run", name, errno.ENOENT, "it is not on the task's PATH")


def _peer_variables(launch: Launch, peers: Peers) -> dict[bytes, bytes]:
    """torchrun reads each of its options from a PET_ variable, so it needs none on its command line."""
    rank, nodes, master = launch.index, len(peers.hosts), {"MASTER_ADDR": peers.hosts[0], "MASTER_PORT": peers.port}
    ours = {"TASKYARD_RANK": rank, "TASKYARD_NODES": nodes, "TASKYARD_HOSTS": ",".join(peers.hosts)}
    torchrun = {"NODE_RANK": rank, "NNODES": nodes, "NPROC_PER_NODE": max(len(launch.gpus), 1), **master}
    variables = ours | master | {f"PET_{name}": value for name, value in torchrun.items()}
    return {name.encode(): str(value).encode() for name, value in variables.items()}
