"""The forgotten login on a machine that has a shared server, and the login that hides one's own server."""

import subprocess
import sys
from contextlib import closing

import pytest

from tests.machines import UIDS, Machine

# Listens under a name that claims to be this user id's, and never accepts a connection.
POSER = """
import socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind(f"\\0taskyard-shared/server/{sys.argv[1]}/{'0' * 16}")
listener.listen(100)
print(flush=True)
sys.stdin.read()
"""
FIND = "from taskyard.system import neighbours; print(neighbours.find())"


@pytest.mark.slow
def test_a_neighbour_is_named_truthfully_and_keeps_nobody_from_their_own_server():
    with closing(Machine("box")) as box:

        def pose_as(name):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            box.bob.spawn("poser", sys.executable, "-c", POSER, UIDS[name], **pipes).stdout.readline()

        pose_as("root")
        assert box.cleo.python(FIND) == "None\n"
        pose_as("bob")
        assert box.bob.python(FIND) == "None\n"
        assert box.cleo.run(sys.executable, "-c", FIND, env={"TASKYARD_STANDALONE": "1"}).stdout == "None\n"

        said = box.alice.cli("submit", "--hold", "--", "true").stderr  # who has chosen a TASKYARD_HOME
        assert "bob runs a shared Taskyard server on this machine, and yours now hands out the same" in said
        del box.cleo.env["TASKYARD_HOME"]
        assert "ask bob for a join string" in box.cleo.cli("ls", status=1).stderr
        assert not (box.cleo.dir / ".local").exists()
        box.cleo.cli("server", "start", "--no-worker")
        box.cleo.cli("server", "stop")
        assert box.cleo.cli("submit", "--hold", "--", "true").stdout == "1\n"


@pytest.mark.slow
def test_the_owner_of_a_server_is_told_when_a_login_comes_first(site):
    hint = "comes before the server that you run on this machine"
    alice = site.user("alice")
    assert hint not in alice.cli("ls").stderr
    alice.cli("server", "start", "--no-worker")
    assert [hint in alice.cli("ls").stderr for _ in range(2)] == [True, False]
    assert hint in alice.cli("token", "ls", status=1).stderr

    owner = site.rig  # whose login leads to their own server, which matters only once it has fewer rights
    assert hint not in owner.cli("login", site.token("owner")).stderr
    assert hint in owner.cli("token", "ls", status=1).stderr
