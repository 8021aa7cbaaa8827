"""The soak's machines: a hub with the servers, two with workers, and a laptop with the users."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

import taskyard
from taskyard.client.daemon import local
from taskyard.model.errors import Unavailable
from taskyard.system.home import Home
from tests.machines import PORT, Cable, Machine
from tests.postgresql import PostgreSQL
from tests.releases import RELEASES, ROOT, Installation
from tests.rig import TASKYARD, is_alive, until

PATIENT = {"unreachable_after": "15s", "lost_after": "5m"}
_SETTINGS = PATIENT | {"max_memory_percent": 100, "min_free_disk": "1M", "kill_grace": "2s"}
_PATIENCE_SECONDS = 180
_CLONE_NEWNET = 0x40000000
_ESTABLISHED = "01"
_ROLES = ("supervisor", "agent", "runner", "work_folder")


def eventually(condition, what):
    """Like `until`, but at a slower pace, and through whatever is being done to the servers meanwhile."""

    def attempt():
        with suppress(Unavailable):
            if value := condition():
                return value
        time.sleep(0.2)
        return None

    return until(attempt, what, _PATIENCE_SECONDS)


def role_of(process):
    """A keeper is a fork of its supervisor, and looks like one."""
    with suppress(psutil.Error):
        words = " ".join(process.cmdline())
        return next((role for role in _ROLES if f"taskyard.worker.{role}" in words), "other" if words else None)
    return None


class Disk:
    """A tmpfs that only this machine has."""

    def __init__(self, machine, path, megabytes, uid=0):
        options = f"size={megabytes}m,mode=700,uid={uid},X-mount.mkdir"
        subprocess.run([*machine.enter(), "mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)
        self._filler = machine.path(path) / "filler"

    def fill(self):
        with suppress(OSError), open(self._filler, "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))

    def free(self):
        self._filler.unlink()


class Server:
    def __init__(self, hub, name, port, options):
        self.name, self._hub, self._env = name, hub, {"TASKYARD_HOME": f"/run/disk/{name}"}
        self._options = ["--no-worker", "--listen", f"{Cable.HUB}:{port}", *options]
        self.home = Home(hub.path(self._env["TASKYARD_HOME"]))
        self.start()

    def start(self):
        self.process = self._hub.root.spawn(self.name, *TASKYARD, "server", "run", *self._options, env=self._env)
        eventually(lambda: self.status().running, f"{self.name} to start")

    def ask(self, expression):
        """Evaluate an expression on the owner's `client`, in the release that is installed."""
        program = f"import taskyard; client = taskyard.Client(start=False); print({expression})"
        return self._hub.root.run(sys.executable, "-c", program, env=self._env).stdout.strip()

    def status(self):
        assert self.process.poll() is None, f"{self.name} has exited by itself"
        return local.status(self.home)


class Worker:
    def __init__(self, login, name, join, folder, *options):
        self._program = "env", f"--chdir={folder}", *TASKYARD, "worker"
        self.name, self.machine, self._login = name, login.machine, login
        self._options = ["--name", name, "--cpus", 2, "--mem", "2G", "--gpus", "none", *options]
        self._env = {"TASKYARD_JOIN": join, "TASKYARD_HOME": f"/tmp/{name}/home"}
        self.disk = Disk(self.machine, f"/tmp/{name}", 32, login.uid)
        self.folder = self.machine.path(f"/tmp/{name}/home/workers/{name}")
        self.start()

    def start(self):
        self.process = self._login.spawn(self.name, *self._program, *self._options, env=self._env, umask=0)

    def is_back(self, killed):
        """Whether a new agent has a link. It dials only once it has cleared up after the old one."""
        assert self.process.poll() is None, f"worker {self.name} has exited by itself"
        table = Path(f"/proc/{self.machine.pid}/net/tcp").read_text().splitlines()[1:]
        links = {f"socket:[{row[9]}]" for row in map(str.split, table) if row[3] == _ESTABLISHED}
        for agent in set(self.family("agent")) - set(killed):
            with suppress(OSError):
                return any(os.readlink(path) in links for path in Path(f"/proc/{agent.pid}/fd").iterdir())
        return False

    def family(self, role):
        """The supervisor's live descendants in that role."""
        return [each for each in psutil.Process(self.process.pid).children(recursive=True) if role_of(each) == role]

    def keepers(self):
        return self.family("supervisor")


class Cluster:
    """The worker `steady` keeps its supervisor and agent to the end, so that their growth can be measured.

    The cluster starts as the last release. `upgrade` makes it the present code.
    """

    def __init__(self, stack, store, folder, seconds):
        """`stack` switches it all off. `folder` gets the logs, and all that tasks and users write."""
        self.common = folder / "common"
        for path in (self.common, *(self.common / name for name in ("marks", "locks", "orders", "runs"))):
            path.mkdir()
            path.chmod(0o777)
        self.postgresql = stack.enter_context(closing(PostgreSQL())) if store == "postgresql" else None
        self._installation = Installation([*RELEASES][-1], self.common / "release")
        self.machines = []
        for host in ("hub", "node-1", "node-2", "laptop"):
            machine = Machine(
                host, [self.common, *([self.postgresql.dir] if host == "hub" and self.postgresql else [])]
            )
            for login in (machine.root, machine.bob, machine.cleo):
                login.env["PYTHONPATH"] = f"{self._installation.path}:{ROOT}"
            stack.callback(machine.switch_off)
            stack.callback(lambda machine: (folder / f"{machine.host}.log").write_text(machine.logs()), machine)
            self.machines.append(machine)
        hub, first, second, self.laptop = self.machines
        self.cables = {each: Cable(hub, each, number) for number, each in enumerate(self.machines[1:], 2)}
        _join_network_of(hub)

        self.disk = Disk(hub, "/run/disk", 48 + int(seconds) // 8)
        self.database = self.postgresql and self.postgresql.new_database()
        options = ["--store", self.database, "--files", "/run/disk/files"] if self.postgresql else []
        self.servers = [Server(hub, f"server-{n}", PORT + n, options) for n in ((1, 2) if self.postgresql else (1,))]
        self.client = taskyard.Client(home=self.servers[0].home.path, start=False)
        self.servers[0].ask(f"client.config({_SETTINGS})")
        join = self.servers[0].ask("client.create_token('machines', role='worker').join")
        self.steady = Worker(first.root, "steady", join, self.common)
        self.workers = [
            self.steady,
            Worker(second.root, "box", join, self.common, "--no-shared-files"),
            Worker(second.bob, "shared", join, self.common, "--shared"),
        ]
        self.users = {}

    def upgrade(self):
        """Give the last release some work, and upgrade as the manual says while that work runs and waits."""
        leader, early = self.servers[0], self.laptop.cleo
        eventually(lambda: leader.ask("len(client.workers())") == str(len(self.workers)), "the workers")
        env = {"TASKYARD_SERVER": leader.ask("client.create_token('cleo').join")}
        early.run("env", f"--chdir={self.common}", sys.executable, "-m", "tests.soak.early_user", env=env)
        assert leader.ask("taskyard.__version__") == [*RELEASES][-1]

        self._installation.upgrade()
        for server in reversed(self.servers):  # the standby goes first
            server.process.terminate()
            server.process.wait()
            server.start()
        self.await_workers()

    def await_workers(self):
        """Each in turn, since other faults go on meanwhile."""
        for name in (worker.name for worker in self.workers):
            eventually(lambda name=name: (name, "ready") in {(w.name, w.state) for w in self.client.workers()}, name)

    def leader(self):
        return eventually(lambda: next((each for each in self.servers if each.status().leader), None), "a leader")

    def let_users_in(self, seed):
        for login in (self.laptop.root, self.laptop.alice, self.laptop.bob):
            join = self.client.create_token(login.name, role="user" if login.uid else "admin").join
            env = {"TASKYARD_SERVER": join, "PYTHONPATH": ROOT}
            command = "env", f"--chdir={self.common}", sys.executable, "-m", "tests.soak.user", seed
            self.users[login.name] = login.spawn(login.name, *command, env=env, stdin=subprocess.PIPE)

    def processes(self):
        return [each for machine in self.machines for each in machine.processes() if is_alive(each.pid)]


def _join_network_of(machine):
    """For this thread and those that it starts. The real network has no such addresses as the servers give out."""
    with open(f"/proc/{machine.pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
