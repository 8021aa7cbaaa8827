"""A join string with several addresses, of which some refuse, stand by or freeze."""

import os
import select
import shutil
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress

import msgspec
import pytest

import taskyard
from taskyard.model.messages.endpoint import parse_endpoint, split_address
from taskyard.server.auth.certificate import Certificate, context_for
from tests.access.peers import with_token
from tests.access.site import Site
from tests.rig import PATIENCE_SECONDS, needs, until

SMALL = ["--cpus", 2, "--gpus", "none"]


class Port:
    """Hands each connection to `serve`, on a thread."""

    def __init__(self, serve):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address, self.visits = f"127.0.0.1:{self._listener.getsockname()[1]}", 0
        threading.Thread(target=self._accept, args=[serve], daemon=True).start()

    def _accept(self, serve):
        def visit(link):
            with link, suppress(OSError):
                serve(link)

        with suppress(OSError):
            while True:
                threading.Thread(target=visit, args=[self._listener.accept()[0]], daemon=True).start()
                self.visits += 1

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


def relay(stack, address):
    """A way to the server that falls silent, and stays open, once its `frozen` is set."""
    frozen, done = threading.Event(), threading.Event()

    def serve(near):
        with socket.create_connection(split_address(address)) as far:
            while (source := select.select([near, far], [], [])[0][0]) and not frozen.is_set():
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)
            done.wait()

    port = stack.enter_context(closing(Port(serve)))
    port.frozen = frozen
    stack.callback(done.set)
    return port


def standby(stack, site):
    """It shows the certificate that it finds in the store."""
    site.client.backup(copy := site.rig.dir / "copy.db")
    with closing(sqlite3.connect(copy)) as db:
        (record,) = db.execute("SELECT record FROM facts WHERE name = 'certificate'").fetchone()
    context = context_for(msgspec.json.decode(record, type=Certificate))

    def serve(plain):
        with context.wrap_socket(plain, server_side=True) as link:
            link.recv(65536)
            link.sendall(b'HTTP/1.1 421 Misdirected Request\r\nContent-Length: 15\r\n\r\n{"error": "no"}')

    return stack.enter_context(closing(Port(serve)))


@pytest.mark.slow
def test_addresses_that_refuse_are_frozen_or_stand_by_are_passed_over(site, stack):
    real = parse_endpoint(join := site.token("alice"))
    refusing = stack.enter_context(socket.socket())
    refusing.bind(("127.0.0.1", 0))
    silent, waiting = relay(stack, real.addresses[0]), standby(stack, site)
    silent.frozen.set()
    addresses = f"127.0.0.1:{refusing.getsockname()[1]}", silent.address, waiting.address, *real.addresses
    env = {"TASKYARD_SERVER": with_token(join, real.token, addresses=addresses).text()}
    site.rig.add_worker("w", *SMALL, env=env)
    assert site.rig.cli("run", "--", "echo", "through", env=env).stdout == "through\n"
    assert min(silent.visits, waiting.visits) >= 2


@pytest.mark.slow
def test_a_worker_a_session_and_a_wait_leave_a_server_that_freezes(site, stack):
    site.client.config(unreachable_after="1h", lost_after="2h")
    real = parse_endpoint(join := site.token("alice"))
    first = relay(stack, real.addresses[0])
    join = with_token(join, real.token, addresses=(first.address, *real.addresses)).text()
    site.rig.add_worker("w", *SMALL, env={"TASKYARD_JOIN": join})
    client = taskyard.Client(join)
    job = client.submit(shell="echo begun; until [ -e go ]; do sleep 0.05; done; echo ended", cwd=site.rig.dir)
    with (site.rig.dir / "followed").open("w") as output:
        follower = site.rig.spawn("logs", "-f", job, env={"TASKYARD_SERVER": join}, stdout=output)
    with taskyard.Executor(client=client) as pool:
        assert pool.submit(abs, -1).result(PATIENCE_SECONDS) == 1
        until(lambda: site.rig.lines("followed") == ["begun"], "the first line")
        first.frozen.set()
        (site.rig.dir / "go").touch()
        assert pool.submit(abs, -2).result(PATIENCE_SECONDS) == 2
    assert follower.wait(PATIENCE_SECONDS) == 0
    assert site.rig.lines("followed") == ["begun", "ended"]
    assert len(job.show().tasks[0].attempts) == 1


def test_a_name_that_resolves_to_ipv6_first_connects(site, tmp_path):
    needs(os.geteuid() == 0 and shutil.which("unshare"), "root, to show a process another /etc/hosts")
    (hosts := tmp_path / "hosts").write_text("::1 twofold\n127.0.0.1 twofold\n")
    prefix = ["unshare", "--mount", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]
    real = parse_endpoint(join := site.token("alice"))
    env = {"TASKYARD_SERVER": with_token(join, real.token, addresses=(f"twofold:{real.addresses[0][10:]}",)).text()}
    site.rig.add_worker("w", *SMALL, env=env, prefix=prefix)
    assert site.rig.spawn("run", "--", "true", env=env, prefix=prefix).wait(PATIENCE_SECONDS) == 0


def test_a_server_on_every_address_lists_those_that_others_can_reach(rig):
    needs(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2, for a network namespace")
    setup = "ip link set lo up && ip addr add 192.0.2.1/32 dev lo && ip addr add 192.0.2.2/32 dev lo"
    prefix = ["unshare", "--net", "sh", "-c", f'{setup} && exec "$@"', "sh"]
    assert rig.spawn("server", "start", "--no-worker", "--listen", "0.0.0.0:7477", prefix=prefix).wait() == 0
    addresses = parse_endpoint(Site(rig).token("alice")).addresses
    assert addresses == ("192.0.2.1:7477", "192.0.2.2:7477", f"{socket.gethostname()}:7477")
