"""The first process of a worker: `python -m taskyard.worker.supervisor OPTIONS`.

It starts the agent, and restarts it when it dies. Keepers are forked from it, so it imports little. It is also their
subreaper: the processes that a dead keeper leaves become its children, and it kills them.
"""

import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from itertools import count

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.model.protocol import PROTOCOL
from taskyard.system.home import Home, account_name, is_still_at, private, take_lock
from taskyard.worker.disk import host_rename
from taskyard.worker.host import delegation, tree
from taskyard.worker.keeper import posix_spawn
from taskyard.worker.keeper.main import Keeper
from taskyard.worker.options import BAD_INPUT, DONE, REFUSED, RELOAD, WorkerOptions, options_from, python_command, say

_KEEPERS_SECONDS = 2.0  # for keepers that have lost their agent to end their own trees, and save what they know
_SWEEP_MILLISECONDS = 20
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# What the agent is sent for the first, second and third Ctrl-C.
_EACH_CTRL_C = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)


class Supervisor:
    """Keeps an agent running, forks keepers for it, and kills orphaned processes."""

    def __init__(self, options: WorkerOptions, work_lock: int, survives_hangup: bool) -> None:
        self._options, self._work_lock = options, work_lock
        self._keepers: dict[int, bytes] = {}  # the agent's serial number for each live keeper, by pid
        self._dead_keepers: list[bytes] = []  # the agent hears of these once nothing is left of them
        self._agent: int | None = None  # its pid, while it lives
        self._agent_status = 0  # the exit status of the last agent
        self._inherited = set(tree.children(os.getpid()))  # such as the `tee` of `taskyard worker > >(tee log)`
        self._stops = 0  # how often it has been told to stop
        self._leaving = False  # it was told to stop or drain, so it starts no new agent
        # A pipe that carries the number of each signal received.
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGTSTP, *_STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._stop_signals = set(_STOP_SIGNALS) - ({signal.SIGHUP} if survives_hangup else set())
        tree.become_subreaper()

    def run(self) -> int:
        """Run agents, one after another, until one exits on purpose. Return the status to exit with."""
        while True:
            began = time.monotonic()
            status = self._run_agent()
            if self._leaving and status not in (BAD_INPUT, REFUSED):
                return DONE
            if status in (DONE, BAD_INPUT, REFUSED, RELOAD):
                return status
            lock_path = self._options.file("work.lock")
            if not (os.path.isdir(self._options.spool) and is_still_at(self._work_lock, lock_path)):
                raise TaskyardError(f"this worker's folder {self._options.file()} was deleted. Start it again.")
            say(f"the agent died (status {status}); starting another")
            self._wait(None, 1000 if time.monotonic() - began < 1 else 0)
            if self._leaving:
                return DONE

    def _run_agent(self) -> int:
        """Start an agent and serve it until it exits, then kill whatever is left. Return its exit status."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                command = [*python_command("taskyard.worker.agent", self._options), str(theirs.fileno()), str(PROTOCOL)]
                # Blocked until it can handle them.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
                inherited = [theirs.fileno(), self._work_lock]
                agent = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=inherited, start_new_session=True)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
            self._agent = agent.pid
            agent.returncode = 0  # `_wait` reaps it, so Popen must not try to
            link: socket.socket | None = ours
            while self._agent:
                if self._dead_keepers and self._kill_strays():
                    self._report_dead_keepers(ours)
                has_request = self._wait(link, _SWEEP_MILLISECONDS if self._dead_keepers else None)
                if has_request and not self._fork_keeper(ours):
                    link = None
        deadline = time.monotonic() + _KEEPERS_SECONDS
        while self._keepers and time.monotonic() < deadline:
            self._wait(None, _SWEEP_MILLISECONDS)
        self._keepers.clear()
        while not self._kill_strays():
            self._wait(None, _SWEEP_MILLISECONDS)
        self._dead_keepers.clear()
        return self._agent_status

    def _report_dead_keepers(self, agent: socket.socket) -> None:
        """Tell the agent which keepers have died and been cleaned up after.

        It never waits for the agent, which may itself be waiting to ask for a keeper.
        """
        with suppress(ConnectionError, BlockingIOError):
            while self._dead_keepers:
                agent.send(self._dead_keepers[-1], socket.MSG_DONTWAIT)
                self._dead_keepers.pop()

    def _wait(self, link: socket.socket | None, milliseconds: int | None) -> bool:
        """Wait for an event or the timeout, handle signals and reap children. Return whether `link` can be read."""
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        if link:
            poller.register(link, select.POLLIN)
        ready = dict(poller.poll(milliseconds))
        if self._signals in ready:
            for number in os.read(self._signals, 4096):
                self._on_signal(number)
        with suppress(ChildProcessError):
            while stopped := os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG):
                if stopped.si_uid != os.getuid():  # or its account could put off a time limit or a cancel for ever
                    tree.send([stopped.si_pid], signal.SIGCONT)
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped
                self._inherited.discard(pid)
                if pid == self._agent:
                    self._agent, self._agent_status = None, os.waitstatus_to_exitcode(status)
                elif (name := self._keepers.pop(pid, None)) and status:
                    self._dead_keepers.append(name)
        return link is not None and link.fileno() in ready

    def _on_signal(self, number: int) -> None:
        """Pass a signal to stop or drain on to the agent. Each repeated Ctrl-C is passed on as a harder one."""
        if number == signal.SIGUSR1:
            order = signal.SIGUSR1
        elif number in self._stop_signals:
            order = _EACH_CTRL_C[min(self._stops, 2)] if number == signal.SIGINT else signal.SIGTERM
            self._stops += 1
        else:
            if number == signal.SIGTSTP:  # the agent would go on taking tasks, for which nobody could fork a keeper
                say("a worker cannot be suspended. Ctrl-C stops it, and `taskyard drain` keeps new work from it.")
            return
        self._leaving = True
        if self._agent:
            tree.send([self._agent], order)

    def _kill_strays(self) -> bool:
        """Kill the processes that dead keepers have left. Return True if there were none."""
        # Each keeper starts a session, so a process in this one is no task's: its starter left it.
        spared, session = {self._agent, *self._keepers, *self._inherited}, os.getsid(0)
        strays = [pid for pid in tree.children(os.getpid()) if pid not in spared and os.getsid(pid) != session]
        tree.send(tree.with_descendants(strays), signal.SIGKILL)
        return not strays

    def _fork_keeper(self, agent: socket.socket) -> bool:
        """Read one request from the agent, and fork a keeper for it. Return False if the agent has gone."""
        try:
            name, descriptors, _, _ = socket.recv_fds(agent, 64, 1)
        except ConnectionError:
            return False
        if not name:
            return False
        with socket.socket(fileno=descriptors[0]) as link:
            link.set_inheritable(False)
            try:
                pid = os.fork()
            except OSError as error:
                self._dead_keepers.append(b"%s %d" % (name, error.errno or 0))
                return True
            if pid == 0:
                self._become_keeper(link, agent)
            self._keepers[pid] = name
        return True

    def _become_keeper(self, link: socket.socket, agent: socket.socket) -> None:
        """Run as a keeper in a newly forked child. It never returns."""
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            agent.close()
            Keeper(link, self._options).run()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def _reset_inherited_state() -> None:
    """Drop the descriptors, signal settings, umask and directory of whoever started us, so that no task gets them."""
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # some may lie above the limit on open files
    posix_spawn.reset_signals()
    os.umask(0o077)
    os.chdir("/")


def _claim_name(options: WorkerOptions) -> WorkerOptions:
    """Choose the worker's name, and lock its folder to keep that name. Return the options with the name filled in."""
    host = options.host or socket.gethostname()
    is_named_after_host = not (options.name or options.host)
    usual = f"{account_name()}@{host}"
    usual = "".join(c if c.isalnum() or c in "_@.:+-" else "_" for c in usual)
    names = [options.name] if options.name else (usual if n == 1 else f"{usual}-{n}" for n in count(1))
    for name in names:
        named = msgspec.structs.replace(options, name=name)
        if is_named_after_host:
            host_rename.take_over_folder(named, host)
        os.makedirs(named.spool, exist_ok=True)
        if take_lock(named.file("supervisor.lock")) is not None:
            if is_named_after_host:
                host_rename.record_host(named, host)
            return named
    raise TaskyardError(f"a worker named {options.name} is already running here. Choose another --name.")


def _await_predecessors(options: WorkerOptions) -> int:
    """Wait until every process of an earlier worker with this name has gone, and return the lock that shows it.

    The agent, the keepers and the collectors share this lock, so it is free only when all of them have exited.
    """
    lock = private(options.file("work.lock"), os.O_RDWR | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def main() -> None:
    """Run a worker until it leaves. After an upgrade, execute the new release in this process."""
    options = options_from(sys.argv[1])
    survives_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as under nohup
    _reset_inherited_state()
    try:
        if not os.path.exists("/proc/thread-self/children"):
            raise TaskyardError("this kernel does not list a process's children. Use one with CONFIG_PROC_CHILDREN.")
        home = Home(options.home)
        home.create()
        if options.automatic and take_lock(home.automatic_worker_lock) is None:
            return
        if options.kept and take_lock(home.kept_worker_lock) is None:
            return
        named = _claim_name(options)
        work_lock = _await_predecessors(named)
        named = msgspec.structs.replace(named, cgroup=delegation.claim(may_move=not named.pooled))
        status = Supervisor(named, work_lock, survives_hangup).run()
    except (TaskyardError, OSError) as error:
        say(f"error: {error}")
        sys.exit(getattr(error, "exit_status", 1))
    if status == RELOAD:
        if survives_hangup:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.execv(sys.executable, named.supervisor_command())
    if named.pooled:
        import shutil  # not before, since every keeper is a copy of this process

        shutil.rmtree(named.file(), ignore_errors=True)
    sys.exit(1 if status == REFUSED else status)


if __name__ == "__main__":
    main()
