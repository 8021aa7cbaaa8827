"""Start one task's first process, from inside a keeper."""

import errno
import os
import stat
import subprocess
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from msgspec import msgpack
from msgspec.structs import replace

from taskyard.model.code.record import Source
from taskyard.model.command import launch_placeholders, slurm_programs
from taskyard.model.command.recipe import ITEM, SCRIPT_VARIABLE, Recipe
from taskyard.model.messages.wire import Peers
from taskyard.model.process_state import Limit
from taskyard.model.protocol import PROTOCOL
from taskyard.model.text import from_bytes, printable
from taskyard.model.units import WHOLE, amount
from taskyard.system import process_state
from taskyard.system.home import TASK_HOME_VARIABLE
from taskyard.worker.disk.journal import MARKER_VARIABLE
from taskyard.worker.host.accounts import Account
from taskyard.worker.keeper.derived_port import DerivedPort
from taskyard.worker.keeper.messages import Launch
from taskyard.worker.keeper.output_files import SharedFile
from taskyard.worker.keeper.posix_spawn import Spawner
from taskyard.worker.keeper.script import PREFIX, ScriptFile
from taskyard.worker.options import WorkerOptions

if TYPE_CHECKING:
    from taskyard.worker.keeper.source import InPlace, InWorkFolder

# These run in the submitter's Python, whose Taskyard may be another release than the worker's.
_PRELUDE = f"""\
import sys; sys.path[:] = sys.argv[2:] or sys.path; from taskyard.model.protocol import PROTOCOL
if PROTOCOL < {PROTOCOL}: sys.exit(sys.executable + " has an older Taskyard than the worker. Upgrade it, and retry.")
"""
_RUNNER = _PRELUDE + f"import taskyard.worker.runner as r; r.main(sys.argv[1], {PROTOCOL})"
_SERVER = _PRELUDE + "import taskyard.worker.serving as s; s.main(sys.argv[1])"
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
# Of the worker's own environment. A task is told its GPUs by `Launch.device_variables`.
_WITHHELD = (b"TASKYARD_JOIN", b"CUDA_VISIBLE_DEVICES", b"HIP_VISIBLE_DEVICES", b"GPU_DEVICE_ORDINAL")
# All that other accounts get of root's environment, which may hold secrets.
_PUBLIC_VARIABLES = (b"PATH", b"LANG", b"LC_ALL", b"LC_CTYPE", b"TZ", b"LD_LIBRARY_PATH", b"PYTHONPATH")


class LaunchError(Exception):
    """A task could not be started. As in a shell, its exit code is 127 if something was not found, and else 126."""

    def __init__(self, problem: str, path: bytes, number: int | None, hint: str = "") -> None:
        self.exit_code = 127 if number in (errno.ENOENT, errno.ENOTDIR) else 126
        self.detail = f"{problem} {printable(from_bytes(path))[:500]}: {hint or os.strerror(number or 0)}"


class Launcher:
    """Builds a task's environment and command line, and starts it. It keeps the last recipe for the next attempt."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._decode = msgpack.Decoder(Recipe).decode
        self._spawner = Spawner()
        self._is_new = False  # the recipe has been loaded, and no attempt has been prepared from it
        self._inherited: dict[bytes, bytes] = {}  # the recipe's environment
        self._environment: dict[bytes, bytes] = {}  # that, with the present attempt's own variables
        self._home_variables: dict[bytes, bytes] = {}  # from `_choose_home`
        self._folders: list[bytes] = []  # the recipe's PATH
        self._supplied: list[bytes] = []  # folders that go before those, for this attempt
        self._found_shell: bytes | None = None  # the cached answer of `_shell`
        self._watch: InPlace | InWorkFolder | None = None  # over the recipe's project, from its first attempt on
        self.limits: list[Limit] = []  # the submitter's, where they are too low for the keeper itself
        self.recipe = Recipe(words=[], cwd=b"/", umask=0)  # the job's command, directory and environment
        self.script = ScriptFile()  # the present attempt's copy of a stored script
        self.port = DerivedPort()  # the present attempt's, if it is one of Slurm's jobs
        self.no_input = os.open(os.devnull, os.O_RDONLY)  # the stdin of a task that is given none
        # The worker's environment, for tasks without shared files.
        self._own = {name: value for name, value in os.environb.items() if name not in _WITHHELD}
        self.account: Account | None = None  # that the keeper has switched to, if any
        self._account_dir: int | None = None  # a descriptor of that account's folder

    @property
    def environment(self) -> dict[bytes, bytes]:
        """The variables with which the present attempt was started."""
        return self._environment

    def serve(self, account: Account, account_dir: int) -> None:
        """Note that the keeper has become this account, whose runners reach their files through `account_dir`."""
        self.account, self._account_dir = account, account_dir
        self._own = {name: self._own[name] for name in _PUBLIC_VARIABLES if name in self._own}

    def load(self, recipe: bytes) -> None:
        """Take a new recipe. The stages of its preparation may change it until `prepare` is called."""
        self.recipe, self._is_new = self._decode(recipe), True
        self._adapt(self.recipe)

    def variables_so_far(self, launch: Launch) -> dict[bytes, bytes]:
        """Return the attempt's environment variables while its recipe is still being prepared."""
        self._inherited = dict(self.recipe.env)
        self._home_variables = self._choose_home()
        return self._inherited | self._variables(launch)

    def prepare(self, launch: Launch) -> None:
        """Build an attempt's environment, write its script, take on its umask and enter its directory."""
        if self._is_new:
            self._is_new = False
            self._make_runner_command(self.recipe)
            self._inherited = dict(self.recipe.env)
            self._home_variables = self._choose_home()
            self._found_shell = None
            self._watch = None
            self._folders = self._inherited.get(b"PATH", _DEFAULT_PATH).split(b":")
        try:
            if self.recipe.script is not None:
                self.script.write(self.recipe.script)
            self._supplied = [self.script.add_programs(slurm_programs.files())] if self._lacks_sbatch() else []
        except OSError as error:
            raise LaunchError("cannot write the script to", b"/tmp", error.errno) from None
        self._environment = self._inherited | self._variables(launch)
        if launch.gpus and b"CUDA_DEVICE_ORDER" not in launch.device_variables:
            self._environment.pop(b"CUDA_DEVICE_ORDER", None)  # the submitter's could change what the indexes mean
        if slurm_programs.JOB_VARIABLE.encode() in self.recipe.task_variables:
            self._environment |= self.port.claim(self._environment)
        if self._supplied:
            self._environment[b"PATH"] = b":".join(self._supplied + self._folders)
        os.umask(self.recipe.umask)
        try:
            os.chdir(self.recipe.cwd)
        except OSError as error:
            raise LaunchError("cannot enter the directory", self.recipe.cwd, error.errno) from None

    def source_before(self, launch: Launch) -> Source | None:
        """Return the version of its project that the prepared attempt starts on, or None if that is not known."""
        recipe = self.recipe
        if not (recipe.code and recipe.code.project):
            return None
        if self._watch is None:
            from taskyard.worker.keeper import source  # only now, since it would make every keeper larger

            self._watch = source.watch(recipe, recipe.code.project, shared_files=self._options.shared_files)
        return self._watch.before(launch.key[0]) if self._watch else None

    def _choose_home(self) -> dict[bytes, bytes]:
        """Return the task's TASKYARD_HOME, and the home in which its commands talk to the server that runs it.

        The two differ if the job was submitted with `--env TASKYARD_HOME=...`.
        """
        workers = os.fsencode(os.path.dirname(self._options.socket) or self._options.home)
        if b"TASKYARD_HOME" in self.recipe.given_variables:
            submitters = self._inherited.get(TASK_HOME_VARIABLE.encode()) if self._options.shared_files else None
            return {TASK_HOME_VARIABLE.encode(): submitters or workers}
        if b"TASKYARD_HOME" in self._inherited or self.account:
            return {TASK_HOME_VARIABLE.encode(): self._inherited.get(b"TASKYARD_HOME", b"")}
        return {b"TASKYARD_HOME": workers, TASK_HOME_VARIABLE.encode(): workers}

    def _lacks_sbatch(self) -> bool:
        """Return whether a batch script needs its own copy of Taskyard's Slurm commands.

        The submitter's folder of Slurm's commands may be out of reach, or be another attempt's and soon gone.
        """
        if slurm_programs.JOB_VARIABLE.encode() not in self.recipe.task_variables:
            return False
        folder = self._folders[0]
        return folder.startswith(PREFIX) or not os.access(folder + b"/" + slurm_programs.MARK.encode(), os.R_OK)

    def _adapt(self, recipe: Recipe) -> None:
        """Swap in this worker's surroundings if it lacks the submitter's files, and name the task's account."""
        options = self._options
        if not options.shared_files:
            recipe.env = [*self._own.items(), *(pair for pair in recipe.env if pair[0] in recipe.given_variables)]
            recipe.cwd = recipe.cwd if recipe.cwd_given else os.fsencode(options.directory)
            recipe.python = recipe.python and replace(recipe.python, executable=sys.executable, path=[])
        if account := self.account:
            identity = {b"HOME": account.home, b"USER": account.name.encode(), b"LOGNAME": account.name.encode()}
            recipe.env = [*recipe.env, *(pair for pair in identity.items() if pair[0] not in recipe.given_variables)]

    def _make_runner_command(self, recipe: Recipe) -> None:
        """If the recipe is for Python calls, give it the command that starts a runner."""
        if python := recipe.python:
            folder = self._options.file() if self._account_dir is None else f"/proc/self/fd/{self._account_dir}"
            program = _RUNNER if recipe.script is None else _SERVER  # the script is what to serve
            words = (python.executable, *python.flags, "-u", "-P", "-c", program, folder, *python.path)
            recipe.words = [[os.fsencode(word)] for word in words]

    def _variables(self, launch: Launch) -> dict[bytes, bytes]:
        """Return the environment variables that Taskyard sets for this attempt."""
        recipe = self.recipe
        variables = {
            b"TASKYARD_JOB_ID": b"%d" % launch.job,
            b"TASKYARD_INDEX": b"%d" % launch.index,
            b"TASKYARD_ITEM": recipe.value(ITEM, launch.index, launch.item),
            b"TASKYARD_ATTEMPT": b"%d" % launch.number,
            b"TASKYARD_WORKER": (self._options.name or "").encode(),
            b"TASKYARD_CPUS": str(amount(launch.cpus)).encode(),
            **launch.device_variables,
            b"TASKYARD_SERVER": launch.server,
            b"PWD": recipe.cwd,
            MARKER_VARIABLE: launch.marker.encode(),
        }
        if b"OMP_NUM_THREADS" not in self._inherited:
            # The second tells a submission from inside the task that the first was not the user's choice.
            variables[b"OMP_NUM_THREADS"] = variables[b"TASKYARD_THREADS"] = b"%d" % max(launch.cpus // WHOLE, 1)
        if b"PYTHONUNBUFFERED" not in self._inherited and not (recipe.output or recipe.pty or recipe.python):
            # Python would hold its prints back from `logs`, since stdout is a pipe. The second marks it as ours.
            variables[b"PYTHONUNBUFFERED"] = variables[b"TASKYARD_UNBUFFERED"] = b"1"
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
        """Replace the placeholders in a file name or a variable, such as {job}, with this attempt's values."""
        values = {
            b"job": b"%d" % launch.job,
            b"index": b"%d" % launch.index,
            b"serial": b"%d" % (self.recipe.first_serial + launch.key[1]),
            b"restarts": b"%d" % (launch.number - 1) if launch.number > 1 else b"",
            b"host": launch.host.encode(),
            b"hosts": (",".join(launch.peers.hosts) if launch.peers else launch.host).encode(),
            b"worker": (self._options.name or "").encode(),
            b"cpus": str(amount(launch.cpus)).encode(),
            b"gpus": ",".join(launch.gpus).encode(),
            b"brace": b"{",
        }
        return launch_placeholders.filled(text, values)

    def open_file(self, pattern: bytes, launch: Launch) -> tuple[int, SharedFile | None]:
        """Open the file of `--output` or `--error`. Also return the means to share it, if others may write it too."""
        recipe, path = self.recipe, self._filled(pattern, launch)
        in_job = recipe.has_many_tasks and not launch_placeholders.has(pattern, "index", "serial")  # its tasks share it
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
        if recipe.truncate and not in_job:
            flags |= os.O_TRUNC
        try:
            os.makedirs(os.path.dirname(path) or b".", exist_ok=True)
            # Without O_NONBLOCK, a named pipe that nobody reads would hang the keeper.
            descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
            with ExitStack() as on_failure:
                on_failure.callback(os.close, descriptor)
                may_be_shared = (in_job or not launch_placeholders.has(pattern, "job", "serial")) and stat.S_ISREG(
                    os.fstat(descriptor).st_mode
                )
                shared = self._share(descriptor, path, launch, in_job=in_job) if may_be_shared else None
                on_failure.pop_all()
        except OSError as error:
            raise LaunchError("cannot write the output to", path, error.errno) from None
        return descriptor, shared

    def _share(self, descriptor: int, path: bytes, launch: Launch, *, in_job: bool) -> SharedFile:
        """Prepare an output file for several writers, and empty it if this is the job's first task to open it."""
        is_batch_script = slurm_programs.JOB_VARIABLE.encode() in self.recipe.task_variables
        has_one_writer = is_batch_script and launch.peers is not None  # the first node relays the others' output
        shared = SharedFile(descriptor, path, has_other_writers=in_job and not has_one_writer)
        if in_job and self.recipe.truncate:
            # The tasks of a --nodes job start again together, so each of their attempts can begin with an empty file.
            shared.empty_once(f"{launch.store_id}.{launch.job}.{launch.number if launch.peers else 0}".encode())
        return shared

    def spawn(self, launch: Launch, stdin: int, stdout: int, stderr: int) -> int:
        """Start the prepared attempt with these streams, and return its pid. Raises LaunchError."""
        argv = self._argv(launch)
        program = self._find(argv[0])
        try:
            try:
                return self._start(program, argv, stdin, stdout, stderr)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                shell = self._shell()  # it has no #! line
                return self._start(shell, [shell, b"--", program, *argv[1:]], stdin, stdout, stderr)
        except OSError as error:
            interpreter_missing = error.errno == errno.ENOENT and os.path.exists(program)
            hint = "its interpreter is missing, or its #! line ends in CRLF" if interpreter_missing else ""
            raise LaunchError("cannot run", program, error.errno, hint) from None

    def _argv(self, launch: Launch) -> list[bytes]:
        """Return the attempt's command line, with a shell or an interpreter in front where it needs one."""
        recipe = self.recipe
        argv = recipe.argv(launch.index, launch.item)
        if recipe.script is not None and not recipe.python:
            return [*self.script.command(recipe.script, self._shell()), *argv]
        if recipe.prefers_bash:
            return [self._shell(), *argv[1:]]
        if b"BASH_FUNC_" + argv[0] + b"%%" in self._inherited and not self._search(argv[0], os.X_OK):
            return [self._shell(), b"-c", b'"$@"', b"bash", *argv]  # a function that the submitter's shell exported
        return argv

    def _shell(self) -> bytes:
        """Return the task's bash, or this machine's, or /bin/sh where there is none."""
        if self._found_shell is None:
            folders = [*self._folders, *_DEFAULT_PATH.split(b":")]
            self._found_shell = _search(b"bash", folders, os.X_OK) or b"/bin/sh"
        return self._found_shell

    def _start(self, program: bytes, argv: list[bytes], *streams: int) -> int:
        """Start a program with these three streams, and return its pid.

        `posix_spawn` is quicker than a fork, but it cannot set limits, take a terminal or pass on another descriptor.
        """
        if b"_" in self._inherited:  # a shell sets it to the program that it starts, which was `taskyard`
            self._environment[b"_"] = program
        kept = [self._account_dir] if self.recipe.python and self._account_dir is not None else []
        if not (self.recipe.pty or kept or self.limits):
            return self._spawner.spawn(program, argv, self._environment, streams)
        stdin, stdout, stderr = streams
        process = subprocess.Popen(
            argv,
            executable=program,
            env=self._environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=kept,
            process_group=None if self.recipe.pty else 0,
            preexec_fn=self._prepare_child if self.recipe.pty or self.limits else None,
        )
        process.returncode = 0  # the keeper reaps it, with all the rest of its tree
        return process.pid

    def _prepare_child(self) -> None:
        """Take the terminal and set the limits, in the task's first process between fork and exec."""
        if self.recipe.pty:
            os.login_tty(0)
        for limit in self.limits:
            process_state.set_limit(limit)

    def _find(self, name: bytes) -> bytes:
        """Return the path of the program with this name, as a shell would find it. Raises LaunchError."""
        if b"/" in name:
            return name
        # One that cannot be run is named in the error.
        if path := self._search(name, os.X_OK) or self._search(name, os.F_OK):
            return path
        raise LaunchError("cannot run", name, errno.ENOENT, "it is not on the task's PATH")

    def _search(self, name: bytes, mode: int) -> bytes | None:
        """Look for a file on the task's PATH."""
        return _search(name, self._supplied + self._folders, mode)


def _search(name: bytes, folders: list[bytes], mode: int) -> bytes | None:
    """Return the first file of this name in `folders` that can be accessed in this mode, or None."""
    for folder in folders:
        if os.access(path := (folder or b".") + b"/" + name, mode) and not os.path.isdir(path):
            return path
    return None


def _peer_variables(launch: Launch, peers: Peers) -> dict[bytes, bytes]:
    """Return the variables that tell a task of a --nodes job its rank and its peers.

    torchrun reads each of its options from a PET_ variable, so it needs none on its command line.
    """
    rank, nodes = launch.index, len(peers.hosts)
    master = {"MASTER_ADDR": peers.hosts[0], "MASTER_PORT": peers.port}
    ours = {"TASKYARD_RANK": rank, "TASKYARD_NODES": nodes, "TASKYARD_HOSTS": ",".join(peers.hosts)}
    torchrun = {"NODE_RANK": rank, "NNODES": nodes, "NPROC_PER_NODE": max(len(launch.gpus), 1), **master}
    variables = ours | master | {f"PET_{name}": value for name, value in torchrun.items()}
    return {name.encode(): str(value).encode() for name, value in variables.items()}
