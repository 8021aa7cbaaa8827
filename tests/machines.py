"""Made-up machines with real Unix accounts. Each has its own network, host name, accounts and folders.

They share only the code, read-only, and the folders given as `shared`. Nothing else of them outlasts their processes,
and the real /etc/passwd is untouched.
"""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import taskyard
from taskyard.model.messages.endpoint import parse_endpoint
from tests.rig import PATIENCE_SECONDS, TASKYARD, needs, until

UIDS = {"root": 0, "alice": 61001, "bob": 61002, "cleo": 61003}
LAB_GID = 61100  # alice is in this group too
_PASSWD = "".join(f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n" for name, uid in UIDS.items())
_GROUP = "".join(f"{name}:x:{uid}:\n" for name, uid in UIDS.items()) + f"lab:x:{LAB_GID}:alice\n"
PORT = 7477


def need_machines():
    needs(os.geteuid() == 0 and all(map(shutil.which, ("unshare", "nsenter", "ip"))), "root, util-linux and iproute2")


class Machine:
    def __init__(self, host, shared=()):
        need_machines()
        self.host, self._spawned = host, []
        script = Path(__file__).with_name("bare_machine.py")
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "--net", "--uts", sys.executable, "-P", script, host, _PASSWD, _GROUP, *shared],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # it must outlast Ctrl-C, or the machine's processes could not be found
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self.path("/run/logs").mkdir(0o700)
        self.root, self.alice, self.bob, self.cleo = (Login(self, name) for name in UIDS)

    def path(self, path):
        """As the test sees it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def enter(self, directory="/"):
        return ["nsenter", f"--target={self.pid}", "--mount", "--net", "--uts", f"--wdns={directory}"]

    def ip(self, *commands):
        subprocess.run([*self.enter(), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def start(self, name, command, **popen):
        with open(self.path(f"/run/logs/{name}"), "ab") as log:
            popen = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | popen
            self._spawned.append(subprocess.Popen(command, **popen))
        return self._spawned[-1]

    def log(self, name):
        return self.path(f"/run/logs/{name}").read_text(errors="replace")

    def processes(self):
        own, found = os.stat(f"/proc/{self.pid}/ns/mnt"), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self.pid and os.path.samestat(own, os.stat(f"/proc/{process.pid}/ns/mnt")):
                    found.append(process)
        return found

    def logs(self):
        paths = [*self.path("/run/logs").iterdir(), *self.path("/home").glob("*/state/*.log")]
        return "".join(f"--- {self.host}: {path.name}\n{path.read_text(errors='replace')}" for path in paths)

    def switch_off(self):
        def none_left():
            for process in (left := self.processes()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        until(none_left, f"the processes of {self.host} to die")
        for process in [*self._spawned, self._holder]:
            with process:
                process.kill()

    def close(self):
        """A traceback in any log fails the test."""
        logs = self.logs()
        self.switch_off()
        print(logs)
        assert "Traceback" not in logs


class Login:
    """An account on a machine. Its home is closed to the others."""

    def __init__(self, machine, name):
        self.machine, self.name, self.uid, self.home = machine, name, UIDS[name], f"/home/{name}"
        self.dir = machine.path(self.home)
        self.dir.mkdir(0o700)
        os.chown(self.dir, self.uid, self.uid)
        path = f"{self.home}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        self.env = {"PATH": path, "HOME": self.home, "LANG": "C.UTF-8", "TASKYARD_HOME": f"{self.home}/state"}
        # The real systemd must never hear of a test.
        self.dir.joinpath("bin").mkdir(0o755)
        for program in ("systemctl", "loginctl", "busctl"):
            self.write(f"bin/{program}", "#!/bin/sh\necho 'Failed to connect to bus' >&2; exit 1\n", 0o755)

    def write(self, name, text, mode=0o600):
        (self.dir / name).write_text(text)
        (self.dir / name).chmod(mode)
        os.chown(self.dir / name, self.uid, self.uid)
        return f"{self.home}/{name}"

    def lines(self, name):
        return (self.dir / name).read_text().splitlines() if (self.dir / name).exists() else []

    def _command(self, words, env):
        switch = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--init-groups"]
        variables = [f"{name}={value}" for name, value in (self.env | (env or {})).items()]
        return [*self.machine.enter(self.home), *switch, "env", "-i", *variables, *map(str, words)]

    def run(self, *words, status=0, input="", env=None):
        done = subprocess.run(
            self._command(words, env), input=input, capture_output=True, text=True, timeout=2 * PATIENCE_SECONDS
        )
        assert status in (None, done.returncode), f"{words} exited with {done.returncode}:\n{done.stderr}"
        return done

    def cli(self, *arguments, **options):
        return self.run(*TASKYARD, *arguments, **options)

    def python(self, source):
        return self.run(sys.executable, self.write("program.py", source)).stdout

    def spawn(self, log, *words, env=None, **popen):
        return self.machine.start(log, self._command(words, env), **popen)

    def serve(self, host="127.0.0.1", **settings):
        self.cli("server", "start", "--no-worker", "--listen", f"{host}:{PORT}")
        return Served(self, settings)


class Served:
    """A server on a machine. The test reaches it at its socket, whatever becomes of the network."""

    def __init__(self, owner, settings):
        self._socket = f"unix:{owner.dir}/state/server.sock"
        self.client = taskyard.Client(self._socket)
        self.client.config({"max_memory_percent": 100} | settings)

    def token(self, name, role="user", user=None):
        return self.client.create_token(name, role=role, user=user).join

    def client_with(self, join):
        return taskyard.Client(f"{self._socket}#{parse_endpoint(join).token}")

    def admit(self, login):
        """Give it a token, for its own commands and for the test's `login.client`."""
        login.join = login.env["TASKYARD_SERVER"] = self.token(login.name)
        login.client = self.client_with(login.join)
        return login

    def add_worker(self, login, name, *arguments, join=None, env=None):
        env = (env or {}) | ({"TASKYARD_JOIN": join} if join else {})
        process = login.spawn(name, *TASKYARD, "worker", "--name", name, *arguments, env=env)

        def attached():
            assert process.poll() is None, login.machine.log(name)
            return self.state_of(name) == "ready"

        until(attached, f"worker {name}")
        return process

    def state_of(self, name):
        return next((worker.state for worker in self.client.workers() if worker.name == name), None)


class Cable:
    """Joins a machine to the hub, which is at HUB for all of them."""

    HUB = "10.99.0.1"

    def __init__(self, hub, machine, number):
        self._ends = (hub, f"to{number}", f"10.99.0.{number}"), (machine, "eth0", self.HUB)
        hub.ip(f"link add to{number} type veth peer name eth0 netns {machine.pid}")
        for (near, device, peer), (_, _, own) in zip(self._ends, reversed(self._ends), strict=True):
            near.ip(f"address add {own} peer {peer} dev {device}", f"link set {device} up")

    def cut(self):
        """Frames go to a hardware address that nobody has, so they vanish and neither side gets an error."""
        for near, device, peer in self._ends:
            near.ip(f"neighbour replace {peer} lladdr 02:00:00:00:00:99 dev {device} nud permanent")

    def mend(self):
        for near, device, _ in self._ends:
            near.ip(f"neighbour flush dev {device} nud permanent")
