"""The two guides about services, with real Jupyter and a real model."""

import importlib.util
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from taskyard.model.messages.endpoint import parse_endpoint
from tests.machines import Cable, Machine
from tests.rig import needs, until
from tests.transcripts import ROOT, Session, Shell, matches

pytestmark = pytest.mark.slow

RUN_A_CELL = """
import json, os, urllib.request
from websockets.sync.client import connect

headers = {"Authorization": "token " + os.environ["JUPYTER_TOKEN"]}
kernel = json.load(urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:8888/api/kernels", b"{}", headers)))
url = f"ws://127.0.0.1:8888/api/kernels/{kernel['id']}/channels"
with connect(url, additional_headers=headers, open_timeout=90) as link:
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "username": "", "version": "5.3"}
    content = {"code": "import getpass, socket; print(getpass.getuser(), socket.gethostname())", "silent": False}
    message = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
    link.send(json.dumps(message))
    print(next(each for each in map(json.loads, link) if each["msg_type"] == "stream")["content"]["text"], end="")
"""
ASK = """curl "${options[@]}" --data '"hello"' $url"""
FETCH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


def test_jupyter_runs_a_cell_on_another_machine_for_its_owner_alone():
    needs(importlib.util.find_spec("jupyter_server"), "jupyter-server")
    with ExitStack() as stack:
        hub, node, laptop = (stack.enter_context(closing(Machine(host))) for host in ("hub", "node", "laptop"))
        Cable(hub, node, 2), Cable(hub, laptop, 3)
        server = hub.root.serve(Cable.HUB)
        server.add_worker(node.root, "node", "--cpus", 2, "--gpus", "none", join=server.token("machines", "worker"))
        alice = server.admit(laptop.alice)
        shell, session = Shell.of(alice), Session("docs/guides/jupyter.md")
        *starting, forward, stop = session.steps
        for step in starting:
            session.perform(step, shell)

        shell.run(f"{forward.command} > forward.log 2>&1 &")
        until(lambda: matches(forward.shown, "\n".join(alice.lines("forward.log"))), "the address")
        assert shell.run(f"python {alice.write('cell.py', RUN_A_CELL)}") == (0, "alice node\n")
        laptop.bob.run(sys.executable, "-c", FETCH, "http://127.0.0.1:8888/api", status=1)
        until(lambda: f"another account, with the user id {laptop.bob.uid}" in alice.lines("forward.log")[-1])
        session.perform(stop, shell)


def test_a_second_user_calls_a_model_that_scales_and_outlives_a_replica(site):
    needs(shutil.which("curl") and shutil.which("openssl"), "curl and openssl")
    download = [sys.executable, "-c", "import embed; embed.download()"]
    fetch = subprocess.run(download, cwd=ROOT / "examples", capture_output=True)
    needs(fetch.returncode == 0, f"the model from Hugging Face ({fetch.stderr.splitlines()[-1:]})")
    alice, bob = site.user("alice"), site.user("bob")
    alice.add_worker("hers", "--cpus", 2, "--mem", "4G", "--gpus", "none")
    (alice.dir / "examples").symlink_to(ROOT / "examples")
    endpoint, session, printed = parse_endpoint(bob.join), Session("docs/guides/serve-a-model.md"), {}
    with ExitStack() as stack:

        def shell_of(rig):
            def start(command, **pipes):
                env = rig.env | {"TOKEN": rig.token, "HF_HUB_OFFLINE": "1"}
                process = stack.enter_context(subprocess.Popen(command, cwd=rig.dir, env=env, **pipes))
                stack.callback(process.kill)
                return process

            return Shell(start)

        shells = {"alice@box": shell_of(alice), "bob@box": shell_of(bob)}
        for step in session.steps:
            step.shown = step.shown.replace("127.0.0.1:7477", endpoint.addresses[0])
            command = step.command.replace("127.0.0.1:7477", endpoint.addresses[0])
            if command == "taskyard service ls":
                until(lambda step=step: matches(step.shown, alice.cli("service", "ls").stdout), step.shown)
            else:
                printed[command] = session.perform(step, shells[step.login], command)
            if " KILL" in command:
                until(lambda: "1.2" in [r.task for r in alice.client.service("embed").replicas], "a new replica")
                vector = json.loads(shells["bob@box"].run(ASK)[1])
                assert (len(vector), sum(each * each for each in vector)) == (384, pytest.approx(1, abs=1e-4))
    assert any(text.startswith(endpoint.fingerprint) for text in printed.values())
    assert alice.client.show("1.0").tasks[0].attempts[0].signal == "SIGKILL"
