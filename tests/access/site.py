"""A server that listens on loopback, and people who reach it with tokens, each from a home of their own."""

import shlex
import sys
from pathlib import Path

import taskyard
from taskyard.client.daemon import local
from taskyard.model.messages.endpoint import parse_endpoint
from tests.rig import Rig, until


class Site:
    """`rig` is the server's owner, at its socket."""

    def __init__(self, rig):
        self.rig, self.client = rig, rig.client
        self._others = []

    def start(self, *arguments, listen="127.0.0.1:0", **settings):
        self.rig.cli("server", "start", "--no-worker", "--listen", listen, *arguments)
        self.client.config({"max_memory_percent": 100} | settings)
        return self

    def token(self, name, role="user", user=None):
        """Its join string."""
        return self.client.create_token(name, role=role, user=user).join

    def machine(self, name):
        """A rig that knows nothing of the server."""
        folder = Path(self.rig.dir.parent, name)
        folder.mkdir()
        self._others.append(made := Rig(folder))
        return made

    def user(self, name, role="user"):
        """A rig that is logged in with a new token, whose join string is its `join`."""
        made = self.machine(name)
        made.join = self.token(name, role)
        made.token = parse_endpoint(made.join).token
        made.home.create()
        Path(made.home.file("login")).write_text(made.join)
        made.client = taskyard.Client(home=made.home.path)
        return made

    def close(self):
        logs = "".join(other.logs() for other in self._others)
        for each in (self.rig, *self._others):  # its workers first, or they would start more of the others' tasks
            each.close()
        print(logs)
        assert "Traceback" not in logs


def serve_after(rig, preparation):
    """A server in whose process that code has run. Returns a user's endpoint."""
    program = f"{preparation}; import runpy; runpy.run_module('taskyard', run_name='__main__')"
    arguments = ["server", "run", "--no-worker", "--listen", "127.0.0.1:0"]
    rig.spawn(prefix=["sh", "-c", f"exec {shlex.join([sys.executable, '-c', program, *arguments])} 2> ../server.log"])
    until(lambda: local.status(rig.home).running, "the server")
    return parse_endpoint(rig.client.create_token("alice").join)
