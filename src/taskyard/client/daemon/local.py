"""Start, stop and restart the local server. Signals and locks do that, so it works across releases."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec

from taskyard.client.daemon import systemd
from taskyard.model.api import ServerStatus, WorkerView
from taskyard.model.errors import BadInput, TaskyardError, Unavailable
from taskyard.model.messages.endpoint import Endpoint, split_address
from taskyard.model.text import decode_json, plural
from taskyard.system import neighbours
from taskyard.system.home import Home, ServerOptions, default_home, lock_holder, private, take_lock
from taskyard.transport import http_client
from taskyard.transport.discovery import Locator

Changes = Mapping[str, object]  # to the remembered ServerOptions

_START_SECONDS = 60.0
_WORKER_SECONDS = 20.0
_EXIT_SECONDS = 15.0
_HANDOVER_SECONDS = 3.0  # for a standby to take over from a leader that restarts
_COMEBACK_SECONDS = 2.0  # whoever stopped the server may be about to start it again


def status(home: Home) -> ServerStatus:
    """Return the local server's status, also when it does not answer."""
    try:
        answer = http_client.request(Endpoint(socket=home.socket), "GET", "/server", timeout=10)
        return decode_json(answer, ServerStatus)
    except http_client.NoAnswer:
        pid = lock_holder(home.server_lock)
        return ServerStatus(running=False, pid=pid, problem="it is starting or stopping" if pid else None)
    except Unavailable as error:  # frozen, or of another release
        return ServerStatus(running=True, pid=lock_holder(home.server_lock), problem=str(error))


def ensure_running(home: Home, *, unless_stopped: bool) -> None:
    """Start the local server, for a client that got no answer at its socket.

    With `unless_stopped`, only a server that has died is started. One that was stopped on purpose raises `Unavailable`.
    """
    first_start = not os.path.exists(home.server_lock)
    if unless_stopped and (first_start or os.path.exists(home.stopped_marker)):
        if until(lambda: status(home).running, _COMEBACK_SECONDS):
            return
        raise Unavailable("the server was stopped. Its jobs are kept, and carry on after `taskyard server start`.")
    # Anyone can pose as a neighbour, so this stops only someone who has never chosen or used a server of their own.
    if first_start and home.path == os.path.abspath(default_home()) and (neighbour := neighbours.find()):
        raise Unavailable(
            f"{neighbour}, and you are not logged in. {neighbour.how_to_join()}\n"
            "For a separate server, which would hand out the same CPUs and GPUs, run `taskyard server start`."
        )
    with _starting(home):
        if not _is_up(home):
            options = home.options()
            _launch(home, options)
            news = f"started a local server{_describe_worker_resources(home)} (to end: `taskyard server stop`)"
            _say("the server had died, and is running again" if unless_stopped else news)
            _mention_surroundings(home, first_start)


def start(home: Home, changes: Changes) -> bool:
    """Start the local server with these changes to its options. Return False if it was already running."""
    first_start = not os.path.exists(home.server_lock)
    with _starting(home):
        options = chosen_options(home, changes)
        if not _is_up(home):
            _launch(home, options)
            _mention_surroundings(home, first_start)
            return True
    if options != chosen_options(home, {}):
        raise TaskyardError("the server is already running with other options. Use `taskyard server restart`.")
    until(lambda: (now := status(home)).ready or bool(now.problem), _WORKER_SECONDS)
    return False


def restart(home: Home, changes: Changes) -> None:
    """Stop the local server and start it with these changes to its options. Its worker keeps running."""
    with _starting(home):
        options = chosen_options(home, changes)
        _end(home.server_lock, signal.SIGUSR1, _EXIT_SECONDS)
        if (others := Locator(Endpoint(socket=home.socket), home.path)).has_standby:  # or it might lead again itself
            until(lambda: _answers(others.now), _HANDOVER_SECONDS)
        _launch(home, options)


def _answers(server: Endpoint) -> bool:
    """Return whether a server at this endpoint answers a request successfully."""
    with suppress(http_client.NoAnswer, TaskyardError):
        return bool(http_client.request(server, "GET", "/server", timeout=_HANDOVER_SECONDS))
    return False


def stop(home: Home, *, drain: bool = False, kill: bool = False) -> bool:
    """Stop the local server and its worker. Return False if neither was running.

    If tasks are running, `drain` waits for them and `kill` stops them. With neither, that is an error.
    """
    worker = lock_holder(home.automatic_worker_lock)
    if worker is None and lock_holder(home.server_lock) is None:
        return False
    running = _running_tasks(home, worker) if worker else 0
    if running and not (drain or kill):
        raise TaskyardError(
            f"the worker is running {plural(running, 'task')}. Add --drain to wait, or --kill to stop them now."
        )
    if running:
        _say(f"{'stopping' if kill else 'waiting for'} {plural(running, 'running task')}")
    stopping = take_lock(home.stop_lock, wait=True)
    try:
        _end(home.automatic_worker_lock, signal.SIGTERM if kill else signal.SIGUSR1, None)
        with _starting(home):
            with suppress(OSError):
                os.close(private(home.stopped_marker, os.O_WRONLY | os.O_CREAT))
            _end(home.server_lock, signal.SIGTERM, _EXIT_SECONDS)
            _end(home.automatic_worker_lock, signal.SIGUSR1, None)  # one that was only just starting
    finally:
        os.close(stopping or -1)
    return True


def install(home: Home, changes: Changes) -> list[str]:
    """Hand the server and its worker over to systemd, and return the paths of the unit files."""
    home.create()
    options = msgspec.structs.replace(chosen_options(home, changes), systemd=True)
    taking_over = not chosen_options(home, {}).systemd
    if taking_over and (pid := lock_holder(home.automatic_worker_lock)) and (running := _running_tasks(home, pid)):
        raise TaskyardError(
            f"the worker is running {plural(running, 'task')}. Run `taskyard server stop --drain`, then install."
        )
    paths = systemd.write_units(home, worker=options.worker)
    systemd.check_available(paths)
    if taking_over:
        stop(home, drain=True)
    systemd.enable(home, worker=options.worker)
    with _starting(home):
        _end(home.server_lock, signal.SIGUSR1, _EXIT_SECONDS)
        _launch(home, options)
    return paths


def chosen_options(home: Home, changes: Changes) -> ServerOptions:
    """Return the remembered server options with these changes applied."""
    remembered = home.options()
    by_systemd = remembered.systemd and systemd.is_installed(home)
    options = msgspec.structs.replace(remembered, **{**changes, "systemd": by_systemd})
    if options.files and not options.store:
        raise BadInput(
            "--files is for servers that share a PostgreSQL database. Give --store its URL, or --files none."
        )
    wanted, old = options.listen, remembered.listen
    if wanted and old and split_address(wanted) == (split_address(old)[0], 0):
        return msgspec.structs.replace(options, listen=old)  # the port that join strings have
    return options


@contextmanager
def _starting(home: Home) -> Iterator[None]:
    """Hold the lock that lets only one process or thread at a time start or stop the server."""
    home.create()
    with open(home.start_lock, "ab", opener=private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def kept_stopped(home: Home) -> Iterator[None]:
    """Keep the server from starting while the block runs. Raise `TaskyardError` if it is running."""
    with _starting(home):
        if (lock := take_lock(home.server_lock)) is None:
            raise TaskyardError("the server is running. Run `taskyard server stop` first. Nothing was changed.")
        try:
            yield
        finally:
            os.close(lock)


def _is_up(home: Home) -> bool:
    """Return whether the server is running, after waiting for one that is starting or stopping."""
    if not until(lambda: lock_holder(home.server_lock) is None or status(home).running, _START_SECONDS):
        raise Unavailable(f"the server in {home.path} does not answer. Try `taskyard server restart`.")
    return lock_holder(home.server_lock) is not None


def _launch(home: Home, options: ServerOptions) -> None:
    """Start the server, through systemd or as a daemon, and wait until it and its worker are ready."""
    if options.systemd and systemd.is_installed(home):
        home.remember(options)
        systemd.start(home, worker=options.worker)
    else:
        encoded = msgspec.json.encode(msgspec.structs.replace(options, systemd=False))
        with open(home.server_log, "ab", opener=private) as log:
            complaint = subprocess.run(
                [sys.executable, "-P", "-m", "taskyard.server", home.path],
                input=encoded,  # not an argument, since it may hold a password
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                start_new_session=True,
            ).stdout
        if lock_holder(home.server_lock) is None:
            raise TaskyardError(os.fsdecode(complaint) or f"the server did not start. See {home.server_log}.")
    if not until(lambda: status(home).running, _START_SECONDS):
        raise Unavailable(f"the server did not start. See {home.server_log}.")
    if not until(lambda: (now := status(home)).ready or bool(now.problem) or not now.running, _WORKER_SECONDS):
        _say(f"the worker has not attached yet; see {home.automatic_worker_log}")


def _end(lock: str, number: int, seconds: float | None) -> None:
    """Signal the holder of a lock, and wait for it to exit. After `seconds` it is killed, which loses nothing."""
    if not (pid := lock_holder(lock)):
        return
    with suppress(ProcessLookupError):
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)
        if not until(lambda: lock_holder(lock) != pid, seconds):
            os.kill(pid, signal.SIGKILL)
            until(lambda: lock_holder(lock) != pid, None)


def until(holds: Callable[[], object], seconds: float | None) -> bool:
    """Poll until `holds()` is true, and return False if `seconds` pass first. None waits without a limit."""
    began = time.monotonic()
    while not holds():
        waited = time.monotonic() - began
        if seconds is not None and waited > seconds:
            return False
        time.sleep(min(0.005 + waited / 20, 0.2))
    return True


def own_worker(workers: list[WorkerView], supervisor: int | None) -> WorkerView | None:
    """Return the attached worker whose supervisor has this process id on this host, if there is one."""
    own = (each for each in workers if (each.host, each.pid) == (socket.gethostname(), supervisor))
    return next((each for each in own if each.state.is_attached), None)


def _attached(home: Home, supervisor: int | None) -> WorkerView | None:
    """Ask the leading server for the worker with this supervisor. Return None if it has none or does not answer."""
    leader = Locator(Endpoint(socket=home.socket), home.path).now
    try:
        workers = decode_json(http_client.request(leader, "GET", "/workers", timeout=5), list[WorkerView])
    except (http_client.NoAnswer, TaskyardError):
        return None
    return own_worker(workers, supervisor)


def _running_tasks(home: Home, supervisor: int) -> int:
    """Return how many tasks the local worker is running.

    If the server cannot say, they are counted in the process table, where an idle runner looks like a task.
    """
    if view := _attached(home, supervisor):
        return view.running
    import psutil

    busy = 0
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(supervisor)
        keepers = {child.pid for child in worker.children()}
        parents = (process.info["ppid"] for process in psutil.process_iter(["ppid"]))
        busy = len(keepers.intersection(parents))
    return busy


def _describe_worker_resources(home: Home) -> str:
    """Return text such as " with 8 CPUs and 1 GPU", or nothing if the worker has not attached.

    Users are told this because the worker keeps the CPU affinity and the limits of whichever command started it.
    """
    if (worker := _attached(home, lock_holder(home.automatic_worker_lock))) is None:
        return ""
    gpus = f" and {plural(len(worker.gpus), 'GPU')}" if worker.gpus else ""
    return f" with {plural(worker.cpus, 'CPU')}{gpus}"


def rival(options: ServerOptions) -> neighbours.Neighbour | None:
    """Return an account whose shared cluster uses this machine, unless that may be the cluster of this server."""
    found = None if options.store else neighbours.find()  # with a shared store, another server may be its standby
    return None if found and found.kind == "worker" and options.listen else found


def _mention_surroundings(home: Home, first_start: bool) -> None:
    """Warn about a shared server on this machine, other hosts' jobs in this folder, and a logout that kills."""
    if (options := home.options()).worker and (neighbour := rival(options)):
        _say(f"{neighbour}, and yours now hands out the same CPUs and GPUs. {neighbour.how_to_join()}")
    if first_start and home.path == os.path.abspath(default_home()):
        folder = os.path.dirname(home.path)
        if others := sorted(set(os.listdir(folder)) - {socket.gethostname()}):
            _say(f"each host has its own jobs; those of {', '.join(others[:5])} are under {folder}")
    if not options.systemd and systemd.logout_kills():
        _say("this machine ends your processes when you log out; `taskyard server install` keeps them running")


def _say(message: str) -> None:
    with suppress(OSError):
        print(f"taskyard: {message}", file=sys.stderr)
