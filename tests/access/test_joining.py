"""Join strings, logins, and all that a client and a worker do, over TLS."""

import os
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import taskyard
from taskyard.client.calls.session import Session
from taskyard.client.calls.streams import Stream
from taskyard.model.messages.endpoint import parse_endpoint
from tests.access.site import Site
from tests.rig import PATIENCE_SECONDS, kill
from tests.terminal import Terminal

SMALL = ["--cpus", 2, "--gpus", "none"]


@pytest.mark.slow
def test_a_new_user_logs_in_attaches_a_worker_and_runs_things(site):
    printed = site.rig.cli("token", "create", "alice").stdout
    join, alice = printed.strip(), site.machine("laptop")
    assert printed == f"{join}\n"
    assert "as alice (user)" in alice.cli("login", "-", input=f"\ufeff{join}\r\n").stderr
    assert stat.S_IMODE(os.stat(alice.home.file("login")).st_mode) == 0o600
    alice.client = taskyard.Client(home=alice.home.path)
    alice.add_worker("hers", *SMALL)
    data = os.urandom(3_000_000)
    assert alice.cli("run", "--", "cat", input=data, text=False).stdout == data
    assert alice.server_pid is None
    assert [(job["id"], job["user"]) for job in site.rig.json("ls")] == [(1, "alice")]

    terminal = Terminal(alice)
    terminal.begin("taskyard run --pty -- sh -c 'echo name?; read name; echo hello $name'")
    terminal.read_until("name?")
    terminal.type("typed\n")
    terminal.read_until("hello typed")
    terminal.finish()
    terminal.close()

    alice.cli("logout")
    assert alice.cli("server", "status", status=1).stdout == "not running\n"
    assert alice.cli("server", "status", env={"TASKYARD_SERVER": join}).stdout.startswith("running")


@pytest.mark.slow
def test_calls_large_values_and_contexts_cross_tls_and_a_restart(site):
    alice, box = site.user("alice"), site.machine("box")
    box.client = site.client
    box.add_worker("hers", *SMALL, env={"TASKYARD_JOIN": site.token("box", "worker", "alice")})
    large = os.urandom(2_000_000)
    held = taskyard.context(bytes.hex)(large)
    with taskyard.Executor(client=alice.client) as pool:
        assert list(pool.map(abs, range(-2000, 0))) == list(range(2000, 0, -1))
        assert pool.submit(bytes.upper, large).result(PATIENCE_SECONDS) == large.upper()
        assert pool.submit(len, held).result(PATIENCE_SECONDS) == 2 * len(large)
        site.rig.cli("server", "restart")
        assert pool.submit(bytes.lower, large).result(PATIENCE_SECONDS) == large.lower()


def test_a_secret_is_in_no_command_line_task_store_or_log(site):
    join, box = site.token("boss", "admin"), site.machine("box")
    box.client, secret = site.client, parse_endpoint(join).token
    box.add_worker("w", *SMALL, "--join", join, "--no-shared-files", "--shared")
    assert not [process for process in box.processes() if secret in " ".join(process.cmdline())]
    shown = box.cli("run", "--", "env", env={"TASKYARD_SERVER": join, "TASKYARD_JOIN": join}).stdout
    assert "TASKYARD_SERVER=taskyard://1." in shown
    assert secret not in shown + site.rig.cli("token", "ls").stdout + site.rig.cli("token", "ls", "--json").stdout
    files = [path for rig in (site.rig, box) for path in Path(rig.home.path).rglob("*") if path.is_file()]
    for path in files:
        with suppress(FileNotFoundError):  # the worker deletes the task's output once the server has it
            assert secret.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_the_address_certificate_and_tokens_outlast_a_crash(site):
    alice, old = site.user("alice"), site.token("old")
    site.client.revoke_token("old")
    assert "already" in site.rig.cli("server", "start", "--listen", "127.0.0.1:0").stderr
    assert "other options" in site.rig.cli("server", "start", "--listen", "none", status=1).stderr
    kill(site.rig.server_pid)
    assert "no server answers at 127.0.0.1:" in alice.cli("ls", status=1).stderr
    site.rig.cli("server", "start")
    assert alice.client.identity().user == "alice"
    with pytest.raises(taskyard.Unauthorized, match="revoked"):
        taskyard.Client(old).jobs()
    site.rig.cli("server", "restart", "--listen", "none")
    assert psutil.Process(site.rig.server_pid).net_connections("inet") == []
    assert "--listen HOST:PORT" in site.rig.cli("token", "create", "bob", status=1).stderr


def test_advertised_addresses_take_the_place_of_the_one_listened_on(rig):
    site = Site(rig).start("--advertise", "gate.example:443", "--advertise", "[::1]:7477")
    assert parse_endpoint(site.token("alice")).addresses == ("gate.example:443", "[::1]:7477")


def test_mistakes_with_tokens_are_named(site):
    box, machine = site.token("box", "worker"), site.machine("m")
    taken = parse_endpoint(box).addresses[0]
    for rig, arguments, status, said in [
        (site.rig, ["token", "create", "box"], 1, "already a token named box"),
        (site.rig, ["token", "create", "pool/x"], 2, "cannot name a token"),
        (site.rig, ["token", "revoke", "nobody"], 1, "taskyard token ls"),
        (machine, ["login", box], 2, "taskyard worker --join"),
        (machine, ["login", box[:-5]], 2, "the whole join string"),
        (machine, ["server", "start", "--listen", "7477"], 2, "not HOST:PORT"),
        (machine, ["server", "start", "--listen", taken], 1, "Address already in use"),
    ]:
        error = rig.cli(*arguments, status=status).stderr
        assert said in error
        assert len(error.splitlines()) <= 2
        assert parse_endpoint(box).token not in error
    assert not os.path.exists(machine.home.file("login"))


def test_a_login_is_for_all_hosts_unless_a_home_is_chosen(site, tmp_path):
    machine, no_home = site.machine("m"), {"TASKYARD_HOME": ""}
    machine.cli("login", env=no_home | {"TASKYARD_JOIN": site.token("alice")})
    assert (tmp_path / "config/taskyard/login").exists()
    assert taskyard.Client(start=False).identity().user == "alice"
    assert site.rig.client.identity().role == "admin"
    assert machine.cli("server", "status", status=1).stdout == "not running\n"


def test_a_local_command_does_not_import_ssl(site):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "taskyard", "submit", "--", "true"],
        env=site.rig.env,
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "1\n"
    assert "taskyard.transport.dialling" in imported
    assert not imported & {"ssl", "_ssl", "taskyard.transport.tls"}


def test_a_job_of_calls_that_is_made_just_as_the_server_dies_waits_for_its_return(site):
    client, asked = site.user("alice").client, []

    def create():
        asked.append(True)
        if len(asked) == 1:
            site.rig.cli("server", "stop")
        try:
            return client.submit(["true"]).id
        finally:
            site.rig.cli("server", "start")

    session, stream = Session(client), Stream(create, print, lambda error: None)
    session.close(stream)
    assert stream.ended.wait(PATIENCE_SECONDS) and (stream.job, stream.error, len(asked)) == (1, None, 2)
