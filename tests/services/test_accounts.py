"""Services on a root worker, among real accounts."""

import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from tests.machines import Machine
from tests.rig import TASKYARD, until

pytestmark = pytest.mark.slow

POST = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], b'3').read().decode())"
SAY_WHO_CONNECTS = """
import socket, sys
from taskyard.system.sockets import account_of_peer
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    link, peer = listener.accept()
    with link:
        print(account_of_peer(peer, link.getsockname()), flush=True)
"""


@pytest.fixture(scope="module")
def scene():
    with closing(Machine("box")) as box:
        server = box.root.serve()
        server.add_worker(box.root, "box", "--cpus", 4, "--gpus", "none")
        yield SimpleNamespace(box=box, alice=server.admit(box.alice), bob=box.bob)


def test_a_tunnel_connects_as_the_tasks_account_and_not_as_root(scene):
    """A listener may admit root along with its own account, as `taskyard web` does."""
    alice = scene.alice
    job = alice.client.submit([sys.executable, "-c", SAY_WHO_CONNECTS, 7000], cwd="/", clean_env=True)
    alice.spawn("forward", *TASKYARD, "forward", job, "--remote-port", 7000, "--port", 7001)
    until(lambda: alice.run(sys.executable, "-c", POST, "http://127.0.0.1:7001", status=1) and job.logs())
    assert set(job.logs().split()) == {b"%d" % alice.uid}


def test_a_port_that_another_account_has_taken_makes_no_replica_ready(scene):
    client = scene.alice.client
    job = client.job(client.start_service("slow", shell="echo $PORT; sleep 600", cwd="/", clean_env=True).id)
    scene.bob.spawn("listener", sys.executable, "-c", SAY_WHO_CONNECTS, int(until(job.logs)))
    until(lambda: len(scene.box.log("listener").split()) >= 3, "the worker to look at the port")
    assert client.service("slow").state == "starting"


def test_a_served_function_refuses_other_accounts_at_its_own_port(scene):
    scene.alice.python("import taskyard; taskyard.Client().serve(pow, taskyard.context(int)(2), name='power')")
    (replica,) = [each for each in scene.box.processes() if "taskyard.worker.serving" in words(each)]
    url = f"http://127.0.0.1:{replica.environ()['PORT']}"
    assert scene.alice.run(sys.executable, "-c", POST, url).stdout == "8\n"
    assert "403" in scene.bob.run(sys.executable, "-c", POST, url, status=1).stderr


def words(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""
