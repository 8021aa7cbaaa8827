"""A server, a worker and a client on three machines, whose cables can be cut without a sound."""

import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.machines import PORT, Cable, Machine
from tests.rig import TASKYARD, is_alive, until
from tests.server.scripts import await_file

pytestmark = pytest.mark.slow
WORKER = ["--shared", "--no-shared-files", "--cpus", 1, "--gpus", "none"]
PATIENT = {"unreachable_after": "2m"}


@pytest.fixture(scope="module")
def _net():
    with ExitStack() as stack:
        hub, node, laptop = (stack.enter_context(closing(Machine(host))) for host in ("hub", "node", "laptop"))
        cables = Cable(hub, node, 2), Cable(hub, laptop, 3)
        server = hub.root.serve(Cable.HUB, **PATIENT)
        join = server.token("machines", "worker")
        server.add_worker(node.bob, "far", *WORKER, join=join)
        alice = server.admit(laptop.alice)
        yield SimpleNamespace(hub=hub, node=node, alice=alice, server=server, join=join, cables=cables)


@pytest.fixture
def net(_net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a job from this git work tree would run in a snapshot, and not in bob's folder
    for name in ("ran", "go"):
        (_net.node.bob.dir / name).unlink(missing_ok=True)
    return _net


def ran(net):
    return net.node.bob.lines("ran")


def far(net):
    return next(worker for worker in net.server.client.workers() if worker.name == "far")


def let_the_server_give_up(net):
    net.server.client.config(unreachable_after="1s")
    until(lambda: far(net).state == "unreachable", "the server to notice")
    net.server.client.config(PATIENT)


def heal(net):
    """Returns once all that the worker had to do is done."""
    for cable in net.cables:
        cable.mend()
    until(lambda: far(net).state == "ready", "the worker to come back")
    assert net.alice.client.submit(["true"], on=["far"]).wait(60) == "succeeded"


def test_commands_run_with_no_folder_in_common_and_their_output_comes_back(net):
    alice = net.alice
    items = alice.write("items", "a\nb\n")
    script = f"echo {{}} $(hostname) $PWD $GIVEN $INHERITED; [ ! -e {items} ] && [ ! -e /home/root/state ]"
    options = ["--keep-order", "--each", items, "--env", "GIVEN=given"]
    said = alice.cli("run", *options, "--shell", script, env={"INHERITED": "inherited"}).stdout
    assert said == "a node /home/bob given\nb node /home/bob given\n"
    text = "".join(f"{n}\n" for n in range(400_000))
    done = alice.cli("run", "--cwd", "/tmp", "--shell", "cat; pwd >&2; exit 3", input=text, status=3)
    assert done.stdout == text and "/tmp\n" in done.stderr


def test_calls_run_with_no_folder_in_common_and_their_output_comes_back(net):
    net.alice.write("beside.py", "def triple(x):\n    return 3 * x\n")
    program = """
import cloudpickle, os, socket, taskyard, beside

cloudpickle.register_pickle_by_value(beside)

@taskyard.context()
def host():
    return socket.gethostname()

def call(loaded, large):
    print("from", socket.gethostname())
    return loaded, os.getcwd(), large * 2

def nested():
    with taskyard.Executor() as pool:
        return pool.submit(abs, -4).result()

with taskyard.Executor() as pool:
    print(sum(pool.map(beside.triple, range(100))), pool.submit(nested).result())
    loaded, directory, large = pool.submit(call, host(), b"x" * 1_000_000).result()
    print(loaded, directory, len(large))
"""
    assert net.alice.python(program) == "14850 4\nfrom node\nnode /home/bob 2000000\n"
    assert net.alice.cli("logs", "last").stdout == "from node\n"


@pytest.mark.parametrize("cut", ["brief", "long"])
def test_an_assignment_that_is_sent_into_a_cut_cable_runs_once(net, cut):
    net.cables[0].cut()
    job = net.alice.client.submit(shell="echo $TASKYARD_ATTEMPT | tee -a ran", rerun="never")
    assert "sent to far" in job.why().reasons[0].message
    if cut == "long":
        let_the_server_give_up(net)
    assert ran(net) == []
    heal(net)
    assert (job.state, job.logs(), ran(net)) == ("succeeded", b"1\n", ["1"])


def test_a_backlog_whose_recall_is_cut_off_runs_nowhere_else(net):
    client = net.server.client
    client.config({"backlog.metric": "length"})
    job = net.alice.client.submit(shell=f"echo {{}} >> ran; {await_file('go')}", array="1-4", rerun="never")
    until(lambda: ran(net) == ["1"] and far(net).backlog == 3, "the backlog")
    client.resume("far")  # changes nothing, but is answered only once the backlog has been saved and sent
    net.cables[0].cut()
    near = net.server.add_worker(net.hub.bob, "near", *WORKER, join=net.join)  # for which the server wants some back
    client.drain("far")  # and now all
    net.node.bob.write("go", "")
    until(lambda: len(ran(net)) == 4, "the worker, which has heard nothing, to go on")
    let_the_server_give_up(net)
    assert net.alice.client.submit(["true"]).wait(60) == "succeeded"  # on the idle worker
    client.resume("far")
    heal(net)
    assert (job.state, ran(net), net.hub.bob.lines("ran")) == ("succeeded", ["1", "2", "3", "4"], [])
    near.terminate()
    near.wait(60)
    client.config({"backlog.metric": "wait"})


def test_a_cancel_that_is_cut_off_keeps_the_room_until_the_task_has_ended(net):
    job = net.alice.client.submit(shell="echo $$ >> ran; exec sleep 999")
    until(lambda: job.state == "running" and ran(net))
    net.cables[0].cut()
    assert not job.cancel().finished
    let_the_server_give_up(net)
    assert (is_alive(int(ran(net)[0])), job.state, far(net).cpus_used) == (True, "running", 1)
    heal(net)
    assert (is_alive(int(ran(net)[0])), job.state, len(ran(net))) == (False, "cancelled", 1)


def links_of(machine):
    """How many TCP connections it takes to be established."""
    return sum(
        line.split()[3] == "01" for line in machine.path(f"/proc/{machine.pid}/net/tcp").read_text().splitlines()
    )


def test_a_worker_and_clients_notice_a_dead_link_and_carry_on_once_it_is_mended(net):
    alice, gated = net.alice, f"echo x >> ran; {await_file('go')}; echo done"
    program = f"""
import subprocess, taskyard
with taskyard.Executor(cpus=0.5) as pool:
    print(pool.submit(subprocess.getoutput, {gated!r}).result())
"""
    commands = [*TASKYARD, "run", "--cpus", 0.5, "--shell", gated], [sys.executable, "-c", program]
    clients = [alice.spawn("client", *command, stdout=subprocess.PIPE) for command in commands]
    until(lambda: len(ran(net)) == 2 and links_of(alice.machine) >= 2, "both tasks")
    for cable in net.cables:
        cable.cut()
    net.node.bob.write("go", "")
    until(lambda: links_of(net.node) == links_of(alice.machine) == 0, "them to hang up", seconds=30)
    heal(net)
    assert [(client.communicate(timeout=60)[0], client.returncode) for client in clients] == [(b"done\n", 0)] * 2
    assert ran(net) == ["x", "x"]


def test_a_name_that_resolves_to_ipv6_first_reaches_a_server_on_ipv4(net):
    login = net.hub.alice  # what it leaves running would count among the links of the other two
    first = login.python("import socket; print(socket.getaddrinfo('localhost', 1)[0][4][0])")
    assert first == "::1\n"
    server = login.serve("127.0.0.1")
    join = server.token("own", user="alice").replace(f"127.0.0.1:{PORT}", f"localhost:{PORT}")
    assert "@localhost:" in join
    server.add_worker(login, "w", "--gpus", "none", join=join)
    assert login.cli("run", "--", "echo", "hi", env={"TASKYARD_SERVER": join}).stdout == "hi\n"
