"""A runner: the Python process that a worker keeps between calls. It runs under the submitter's interpreter.

After each call it appends the result to a file, so whoever finds it dead knows exactly how far it came. It begins no
call of a batch after the batch's deadline, so from then on the agent may take the rest away without asking.
"""

import atexit
import ctypes
import gc
import io
import marshal
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, BinaryIO, TextIO

from taskyard import pickling
from taskyard.inheritance.setup import Heir
from taskyard.internals import interpreter
from taskyard.model.blob_names import result_name
from taskyard.model.protocol import FREE, PROTOCOL, STALE
from taskyard.pickling import NAME_BYTES, RECORD, Purpose, inputs, script
from taskyard.pickling.results import ResultWriter
from taskyard.worker import user_code

_INDEX = b"TASKYARD_INDEX"
_HEADERS = frozenset({inputs.INPUTS, pickling.SEEDED})
_MOST_KEPT_FUNCTIONS = 256
_DECLINE_SECONDS = 2
_OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND


class Runner:
    """Runs batches of calls from the agent, and restores the process's surroundings after each call."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, name  # its account's folder, and its own key as text
        self._spool = os.path.join(folder, "spool")
        # A descriptor of the file to which it appends each result.
        results_path = os.path.join(self._spool, f"{name}.results")
        self._results = os.open(results_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._values = ResultWriter(folder, name)
        self._heir = Heir()  # applies the submitter's setup
        self._latest_global = b""  # the blob of the last function of the kind GLOBAL
        self._setup = b""  # of the present job
        self._adopted = b""  # the setup that is in force
        self._sources: list[str] = []  # the files of the user's modules that it has imported
        self._seen_modules = 0  # the size of `sys.modules` when `_sources` was made
        self._job = 0  # of the last batch
        self._must_enter = True  # whether to change to the working directory before the next call
        self._pid, self._began_at = os.getpid(), time.time()
        self._environ = interpreter.RAW_ENVIRON  # the dict behind `os.environ`
        # Rewritten in place for each call, since the C library never frees what `setenv` is given.
        self._index_entry = ctypes.create_string_buffer(_INDEX + b"=0", 64)
        self._put_index = partial(ctypes.CDLL(None).putenv, self._index_entry)
        pickling.blob_folder = os.path.join(folder, "blobs")

    def serve(self) -> None:
        """Connect to the agent, load a context if told to, and run batches until the agent closes the link."""
        with _connect(self._folder, self._name) as link, link.makefile("rb") as orders:
            if context := _receive(orders):
                self._load(context)
            self._note_surroundings()
            self._put_index()
            for stream in (1, 2):
                self._redirect(stream)
            link.sendall(FREE)
            while batch := _receive(orders):
                link.sendall(self._run(*batch))

    def _note_surroundings(self) -> None:
        """Save the directory, environment, streams and umask with which each call is to start.

        They include the changes made by a context's load and by an initializer.
        """
        self._cwd, self._clean = os.getcwd(), dict(self._environ)
        self._stdout, self._stderr = sys.stdout, sys.stderr
        self._umask = os.umask(0o077)  # the only way to read it is to set it
        os.umask(self._umask)

    def _load(self, blob: str) -> None:
        """Load a replica's contexts from a blob. If that fails, record the error and exit."""
        try:
            contents = dict(pickling.load_blob(blob))
            script.is_loading_call = True
            if setup := contents.pop(pickling.SETUP_KEY, b""):
                self._heir.prepare(pickle.loads(setup))
            loads = {key: pickle.loads(content) for key, content in contents.items()}
            script.is_loading_call = False
            if setup:
                self._heir.complete()
            for key, (load, arguments, keywords) in loads.items():
                pickling.contexts[key] = load(*arguments, **keywords)
        except BaseException as error:
            value = self._failure(error)
            os.write(self._results, RECORD.pack(-1, -1, 0, 0, 0, len(value)) + value)
            os._exit(1)

    def _run(
        self,
        job: int,
        server: bytes,
        setup: bytes,
        checksums: bytes,
        number: int,
        assignment: int,
        first: int,
        items: list[bytes],
        deadline: float,
    ) -> bytes:
        """Run a batch. `setup` and `checksums` are given only when the job differs from the last batch's."""
        if job != self._job and (self._has_stale_code() or self._heir.has_older_modules(checksums)):
            return STALE
        if job != self._job:
            self._set(b"TASKYARD_SERVER", server)
            self._setup = self._adopted if setup == self._adopted else setup
        self._job = job
        self._must_enter = True  # another directory may have taken the name since the last batch
        self._set(b"TASKYARD_JOB_ID", b"%d" % job)
        self._set(b"TASKYARD_ATTEMPT", b"%d" % number)
        began = time.monotonic()
        for position, item in enumerate(items, first):
            self._environ[_INDEX] = self._clean[_INDEX] = index = b"%d" % position
            self._index_entry.value = _INDEX + b"=" + index
            value = self._call(item)
            out, err = self._hand_over(1, assignment, position), self._hand_over(2, assignment, position)
            record = RECORD.pack(assignment, position, time.monotonic() - began, out, err, len(value)) + value
            if os.write(self._results, record) < len(record):
                sys.exit("the disk is full")
            if out or err:  # such a call is reported by itself, and so needs no other call's result
                self._values.close_segment()
            self._tidy()
            if (began := time.monotonic()) > deadline:
                break
        self._values.close_segment()
        return FREE

    def _set(self, name: bytes, value: bytes) -> None:
        """Set an environment variable for this call and all later ones."""
        self._environ[name] = self._clean[name] = value
        os.putenv(name, value)

    def _call(self, item: bytes) -> bytes:
        """Unpickle and run one call, and return its encoded result or exception."""
        arguments = ()
        try:
            if self._must_enter:
                self._enter()
            script.is_loading_call = True
            if must_adopt := self._setup is not self._adopted and self._setup:
                self._heir.prepare(pickle.loads(self._setup))
            kind, name = item[:1], item[1 : 1 + NAME_BYTES]
            while kind in _HEADERS:
                item = _seed_numpy(item) if kind == pickling.SEEDED else inputs.take_headers(item)
                kind, name = item[:1], item[1 : 1 + NAME_BYTES]
            if kind == pickling.INLINE:
                self._forget_global()
                length = int.from_bytes(item[1:5])
                function, packed = pickle.loads(item[5 : 5 + length]), item[5 + length :]
            else:
                function = script.kept_functions.get(name) or self._function(kind, name)
                packed = item[1 + NAME_BYTES :]
            arguments, keywords = pickle.loads(packed)
            script.is_loading_call = False
            inputs.provided.clear()
            if must_adopt:
                self._heir.complete()
                self._note_surroundings()
                self._adopted = self._setup
            returned = function(*arguments, **keywords)
            if type(returned) in user_code.UNFINISHED:
                returned = user_code.finish(returned)
            if os.getpid() != self._pid:  # a child that the call forked would write over this runner's results
                os._exit(0)
            if (relay := self._heir.relay) and relay.records:
                return self._with_records(returned, relay.attach_records(b""))
            return self._values.encode(returned)
        except BaseException as error:
            if os.getpid() != self._pid:
                user_code.end_forked_child(error)
            script.is_loading_call = False
            inputs.provided.clear()
            return self._failure(error, user_code.describe_arguments(arguments))

    def _with_records(self, returned: object, records: bytes) -> bytes:
        """Encode a result with the call's log records. If there are many, a blob holds both."""
        if len(records) + self._values.apart_bytes < pickling.LARGE_BYTES:
            return self._values.encode(returned) + records
        return pickling.RETURNED_BLOB + self._blob(pickling.dumps(returned, Purpose.RESULT) + records)

    def _enter(self) -> None:
        """Change to the directory in which calls run."""
        try:
            os.chdir(self._cwd)
        except OSError as error:
            raise OSError(error.errno, f"cannot enter the call's directory: {error.strerror}", self._cwd) from None
        self._must_enter = False

    def _function(self, kind: bytes, name: bytes) -> Callable[..., Any]:
        """Load a function from its blob, and keep it for later calls unless its kind forbids that."""
        self._forget_global()
        function: Callable[..., Any] = pickling.load_blob(name.decode())
        if len(script.kept_functions) >= _MOST_KEPT_FUNCTIONS:
            script.kept_functions.clear()
        if kind != pickling.FRESH:
            script.kept_functions[name] = function
        if kind == pickling.GLOBAL:
            self._latest_global = name
        return function

    def _forget_global(self) -> None:
        """Drop the last GLOBAL function from the cache, since loading another may change the classes that it uses."""
        script.kept_functions.pop(self._latest_global, None)

    def _failure(self, error: BaseException, arguments: str = "") -> bytes:
        """Encode an exception as a call's result, and write its traceback to stderr, where `logs` shows it."""
        while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename == __file__:
            error.__traceback__ = error.__traceback__.tb_next
        self._heir.explain(error)
        user_code.explain(error)
        text = "".join(traceback.format_exception(error))
        value = pickling.dump_error(error, text, arguments)
        with suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))
        summary = " ".join(pickling.describe(error).split())[:300].encode(errors="backslashreplace") + b"\n"
        if (relay := self._heir.relay) and relay.records:
            value = relay.attach_records(value)
        if len(value) < pickling.LARGE_BYTES:
            return pickling.RAISED + summary + value
        return pickling.RAISED_BLOB + summary + self._blob(value)

    def _blob(self, value: bytes) -> bytes:
        """Write a large result to a file for the agent to upload, and return its name."""
        name = result_name(value)
        with open(os.path.join(self._folder, "results", name), "wb") as file:
            file.write(value)
        return name.encode()

    def _redirect(self, stream: int) -> None:
        """Point stdout or stderr at a new, empty file."""
        path = os.path.join(self._spool, f"{self._name}.live{stream}")
        with suppress(FileNotFoundError):
            os.unlink(path)
        descriptor = os.open(path, _OUTPUT_FLAGS, 0o600)
        os.dup2(descriptor, stream)
        if descriptor == stream:
            os.set_inheritable(stream, True)
        else:
            os.close(descriptor)

    def _hand_over(self, stream: int, assignment: int, position: int) -> int:
        """Make what a call wrote to this stream its spool file, and return the size of that."""
        try:
            if not os.lseek(stream, 0, os.SEEK_END):
                return 0
        except OSError:  # the call closed it, or put something else in its place
            pass
        live = os.path.join(self._spool, f"{self._name}.live{stream}")
        with suppress(FileExistsError):  # the agent has already linked it, to follow a long call
            os.link(live, os.path.join(self._spool, f"{assignment}.{position}.{stream}"))
        size = os.stat(live).st_size
        self._redirect(stream)
        return size

    def _tidy(self) -> None:
        """Undo a call's changes to the environment, streams and umask, and note whether it changed directory."""
        if self._environ != self._clean:
            os.environb.clear()
            os.environb.update(self._clean)
            self._put_index()
        if sys.stdout is not self._stdout or sys.stderr is not self._stderr or sys.stdout.closed or sys.stderr.closed:
            sys.stdout, sys.stderr = self._stdout, self._stderr = _unbuffered(1), _unbuffered(2)
        os.umask(self._umask)
        try:
            self._must_enter |= os.getcwd() != self._cwd
        except OSError:
            self._must_enter = True

    def _has_stale_code(self) -> bool:
        """Return whether one of the user's modules has changed on disk since this runner started.

        It is asked only between jobs, so that an edit does not change a `map` midway.
        """
        if self._seen_modules != len(sys.modules):
            self._seen_modules = len(sys.modules)
            self._sources = list(pickling.own_modules().values())
        return any(self._began_at < at <= time.time() for path in self._sources for at in _changed_at(path))


def _seed_numpy(item: bytes) -> bytes:
    """Give numpy's global generator the state at the start of this item, and return the call that follows it."""
    end = 5 + int.from_bytes(item[1:5])
    with suppress(ModuleNotFoundError):  # a worker with its own packages may lack numpy, and then no call can use it
        import_module("numpy.random").set_state(pickle.loads(item[5:end]))
    return item[end:]


def _before_exit() -> None:
    """Flush the files that calls have left open. The interpreter may lose their data if they are in a cycle."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):  # it is closed, or nobody is left to tell
                each.flush()
    interpreter.stop_resource_tracker()


def _unbuffered(stream: int) -> TextIO:
    """Return a new text stream that writes straight to this descriptor."""
    return io.TextIOWrapper(io.FileIO(stream, "w", closefd=False), errors="backslashreplace", write_through=True)


def _changed_at(path: str) -> tuple[float, ...]:
    """Return a file's mtime and ctime, or nothing if it is gone. `mv` and `cp -p` change only the ctime."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mtime, status.st_ctime
    return ()


def _connect(folder: str, name: str) -> socket.socket:
    """Connect to the agent, and tell it which runner this is."""
    link = socket.socket(socket.AF_UNIX)
    link.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/runners.sock")
    link.sendall(name.encode() + b"\n")
    return link


def _decline(folder: str, name: str) -> None:
    """Give an older worker its calls back unstarted, so that they wait until it has been upgraded too."""
    with _connect(folder, name) as link, link.makefile("rb") as orders:
        _receive(orders)  # the contexts to load
        time.sleep(_DECLINE_SECONDS)  # the agent starts the next runner as soon as this one has gone
        link.sendall(FREE)
        while _receive(orders):
            link.sendall(STALE)


def _receive(orders: BinaryIO) -> Any:
    """Return the agent's next message, or exit normally if it has closed the link to retire this runner."""
    header = orders.read(4)
    if not header:
        sys.exit()
    return marshal.loads(orders.read(int.from_bytes(header)))


def main(folder: str, workers_protocol: int = 1) -> None:
    """Run as a runner that keeps its files in `folder`. A worker of protocol 1 passes no `workers_protocol`."""
    _, assignment, position = os.environ["TASKYARD_ATTEMPT_ID"].split(".")
    if workers_protocol < PROTOCOL:
        _decline(folder, f"{assignment}.{position}")
    sys.argv[1:] = []
    user_code.refuse_breakpoints()
    atexit.register(_before_exit)  # the first to be registered runs last
    Runner(folder, f"{assignment}.{position}").serve()
