"""What `forward` and the stable address carry, and what they keep apart."""

import socket
import ssl
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest
from websockets.sync.client import connect

from taskyard.model.errors import Forbidden, NotFound
from tests.access.site import Site
from tests.rig import PATIENCE_SECONDS, Rig, until
from tests.services.visiting import ask, ask_once, connection_to, forward, start

GREETER = """
import socketserver, sys
class Greeter(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"hello\\n")
        self.wfile.write(self.rfile.read().upper())
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Greeter).serve_forever()
"""
RECORDER = """
import contextlib, socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    link, seen = listener.accept()[0], b""
    with link, open(sys.argv[2], "a") as record:
        with contextlib.suppress(OSError):
            link.sendall(b"hello\\n")
            while data := link.recv(65536):
                seen += data
        print(seen[-100:], file=record)
"""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Alice has a service that she shares with bob, who has forwarded it."""
    with ExitStack() as stack:
        stack.callback((site := Site(Rig(tmp_path_factory.mktemp("traffic")))).close)
        alice, bob, cleo = map(site.start().user, ("alice", "bob", "cleo"))
        alice.add_worker("hers", "--cpus", 2, "--gpus", "none")
        start(alice, users=["bob"])
        url = urlsplit(bob.client.service("alice/web").url)
        yield SimpleNamespace(site=site, alice=alice, bob=bob, cleo=cleo, url=url, port=forward(bob, "alice/web"))


def at_address(scene):
    return closing(HTTPSConnection(scene.url.netloc, timeout=PATIENCE_SECONDS, context=unverified()))


def unverified():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def token_of(user):
    return {"Authorization": f"Bearer {user.token}"}


@pytest.fixture(params=["forward", "address"])
def way(request, scene):
    """A connection of bob's, with the path under which the service is and the headers that let him in."""
    with connection_to(scene.port) if request.param == "forward" else at_address(scene) as connection:
        prefix, headers = ("/", {}) if request.param == "forward" else (scene.url.path, token_of(scene.bob))
        yield SimpleNamespace(connection=connection, prefix=prefix, headers=headers)


def test_requests_of_every_shape_share_a_connection(way):
    seen = ask(way.connection, f"{way.prefix}a%20b/c?x=%2F", **way.headers)
    assert (seen["url"], seen["query"]) == ("/a b/c", "x=%2F")
    link = way.connection.sock
    way.connection.request("HEAD", way.prefix, headers=way.headers)
    assert way.connection.getresponse().read() == b""
    assert ask(way.connection, way.prefix, b"x" * 30_000_000, **way.headers)["size"] == 30_000_000
    assert ask(way.connection, way.prefix, iter([b"in ", b"chunks"]), **way.headers)["size"] == 9
    assert ask(way.connection, way.prefix, b"four", Expect="100-continue", **way.headers)["size"] == 4
    assert way.connection.sock is link


def test_a_stream_arrives_as_it_is_made_and_ends_with_its_client(scene, way):
    (scene.alice.dir / "go").unlink(missing_ok=True)
    way.connection.request("GET", f"{way.prefix}stream", headers=way.headers)
    response = way.connection.getresponse()
    assert response.readline() == b"first\n"
    (scene.alice.dir / "go").touch()
    assert response.read() == b"second\n"

    (scene.alice.dir / "go").unlink()
    way.connection.request("GET", f"{way.prefix}stream", headers=way.headers)
    with way.connection.getresponse() as response:
        assert response.readline() == b"first\n"
        assert scene.alice.client.service("web").in_flight == 1
    way.connection.close()
    until(lambda: scene.alice.client.service("web").in_flight == 0, "the request to end")


def test_a_websocket_passes_both_ways(scene):
    at_server = {"ssl": unverified(), "additional_headers": token_of(scene.bob)}
    ways = {f"ws://127.0.0.1:{scene.port}/echo": {}, f"wss://{scene.url.netloc}{scene.url.path}echo": at_server}
    for url, options in ways.items():
        with connect(url, proxy=None, max_size=None, compression=None, **options) as link:
            for text in ("one", "x" * 2_000_000):
                link.send(text)
                assert link.recv(PATIENCE_SECONDS) == text.upper()
    until(lambda: scene.alice.client.service("web").in_flight == 0, "the connections to end")


def test_another_protocol_passes_whoever_speaks_first(scene):
    start(scene.alice, "greeter", command=[sys.executable, "-c", GREETER, "{port}"])
    address = "127.0.0.1", forward(scene.alice, "greeter")
    for speaks_first in (True, False):
        with socket.create_connection(address, PATIENCE_SECONDS) as link, link.makefile("rb") as reader:
            if speaks_first:
                link.sendall(b"get key\n")
            assert reader.readline() == b"hello\n"
            if not speaks_first:
                link.sendall(b"get key\n")
            link.shutdown(socket.SHUT_WR)
            assert reader.read() == b"GET KEY\n"


@pytest.mark.parametrize("case", ["odd method", "long method", "greeted", "refused WebSocket"])
def test_a_request_that_passes_for_another_protocol_carries_no_cookie(scene, case):
    """A service's page can have a browser send each of these, and the browser adds the cookie of Taskyard's pages."""
    name = case.replace(" ", "-")
    start(scene.alice, name, command=[sys.executable, "-c", RECORDER, "{port}", name], cpus=0.1)
    with socket.create_connection(("127.0.0.1", forward(scene.alice, name)), PATIENCE_SECONDS) as link:
        if case == "refused WebSocket":
            link.sendall(b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        if case in ("greeted", "refused WebSocket"):
            assert link.recv(100) == b"hello\n"
        method = {"odd method": b"A1", "long method": b"A" * 1_000_000}.get(case, b"GET")
        link.sendall(method + b" / HTTP/1.1\r\nCookie: taskyard-4000=secret\r\n\r\n")
        link.shutdown(socket.SHUT_WR)
        with suppress(ConnectionError):
            while link.recv(100):
                pass
    until(lambda: scene.alice.lines(name)[1:], "the service to record this connection, after its worker's")
    assert "secret" not in "".join(scene.alice.lines(name))


def test_only_those_it_is_shared_with_get_in(scene):
    with at_address(scene) as connection:
        assert "no token" in ask(connection, scene.url.path, status=401)["error"]
        assert "belongs to alice" in ask(connection, scene.url.path, status=403, **token_of(scene.cleo))["error"]
        assert "alice/web" in ask(connection, "/services/bob/web/", status=404, **token_of(scene.bob))["error"]
    assert "belongs to alice" in scene.cleo.cli("forward", "alice/web", status=1).stderr
    assert (scene.cleo.client.service("alice/web").url, scene.bob.client.service("alice/web").users) == (None, [])
    with pytest.raises(Forbidden):
        scene.bob.client.stop_service("alice/web")
    with pytest.raises(NotFound, match="Did you mean alice/web"):
        scene.bob.client.stop_service("web")


def test_no_credential_of_taskyards_reaches_the_service(scene):
    cookies = "taskyard-4000=secret; own=1; __Host-taskyard=secret"
    assert ask_once(scene.port, Cookie=cookies)["headers"]["cookie"] == "own=1"
    with connection_to(scene.port) as connection:  # as a browser does, which connects before it has a request
        connection.connect()
        until(lambda: scene.alice.client.service("web").in_flight == 1, "the silent connection to be passed on")
        assert ask(connection, Cookie=cookies)["headers"]["cookie"] == "own=1"
    with at_address(scene) as connection:
        seen = ask(connection, scene.url.path, Cookie=cookies, **token_of(scene.bob))["headers"]
    assert (seen.keys() & {"cookie", "authorization"}, seen["x-forwarded-prefix"]) == (set(), "/services/alice/web")


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/login?next=1", "/services/alice/web/login?next=1"),
        ("next/", "/services/alice/web/next/"),
        ("/services/alice/web/lab", "/services/alice/web/lab"),
        ("/services/alice/web/../../../api/v1/jobs", "/services/alice/web/api/v1/jobs"),
        ("/services/alice/web/%2E%2e/x", "/services/alice/web/services/alice/x"),
        ("https://127.0.0.1/api/v1/jobs", "/services/alice/web/api/v1/jobs"),
        ("https://elsewhere.example/a", "https://elsewhere.example/a"),
    ],
)
def test_its_content_cannot_act_on_the_origin_of_the_pages(scene, location, expected):
    wanted = {"Location": location, "Set-Cookie": "taskyard=x", "Service-Worker-Allowed": "/"}
    with at_address(scene) as connection:
        connection.request("GET", f"{scene.url.path}headers?{urlencode(wanted)}", headers=token_of(scene.bob))
        with connection.getresponse() as response:
            assert [response.getheader(name) for name in wanted] == [expected, None, None]
            assert response.getheader("Content-Security-Policy") == "sandbox"


def test_forward_refuses_another_host_name_and_broken_requests(scene):
    assert "only as 127.0.0.1" in ask_once(scene.port, status=403, Host="rebound.example")["error"]
    with socket.create_connection(("127.0.0.1", scene.port), PATIENCE_SECONDS) as link:
        link.sendall(b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab")
        assert link.recv(100).startswith(b"HTTP/1.1 400")
