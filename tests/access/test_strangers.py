"""What a peer with no token can make the server do, and what a server with the wrong certificate is told."""

import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import taskyard
from taskyard.model.messages.endpoint import parse_endpoint, split_address
from taskyard.model.protocol import API, SESSION_PATH, WORKER_PATH
from taskyard.transport.dialling import dial
from tests.access.peers import ask, websocket, with_token
from tests.access.site import Site, serve_after
from tests.rig import PATIENCE_SECONDS

UPGRADE = (
    "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: " + "A" * 22 + "=="
)
HUGE_FRAME = "\x82\xff" + (30 * 2**20).to_bytes(8).decode("latin-1")


def test_a_stranger_is_cut_off_long_before_the_end_of_what_it_sends(site):
    endpoint, size = parse_endpoint(site.token("alice")), 100 * 2**20
    for head in [
        f"POST {API}/jobs HTTP/1.1\r\nHost: t\r\nContent-Length: {size}\r\n\r\n",
        f"PUT {API}/blobs/{'0' * 64} HTTP/1.1\r\nHost: t\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n",
        f"POST /nowhere HTTP/1.1\r\nHost: t\r\nContent-Length: {size}\r\n\r\n",
        f"GET {API}/jobs HTTP/1.1\r\nHost: t\r\nEndless: ",
        f"GET {WORKER_PATH} HTTP/1.1\r\nHost: t\r\n{UPGRADE}\r\n\r\n{HUGE_FRAME}",
    ]:
        sent = 0
        with dial(endpoint) as link, suppress(ConnectionError):
            link.settimeout(PATIENCE_SECONDS)
            link.sendall(head.encode("latin-1"))
            while sent < size:
                link.sendall(b"x" * 65536)
                sent += 65536
        assert sent < size / 2, head  # the kernel's buffers hold tens of megabytes


def test_a_stranger_that_dawdles_is_cut_off_and_a_user_is_not(rig):
    """The test's own handshakes must fit in that time too, on a busy machine."""
    endpoint = serve_after(rig, "from taskyard.server.http import tls_listener as t; t.GREETING_SECONDS = 4")
    with ExitStack() as stack:
        session = stack.enter_context(websocket(endpoint, SESSION_PATH))
        links = [stack.enter_context(socket.create_connection(split_address(endpoint.addresses[0])))]
        for said in [
            "",
            "GET /healthz HTTP/1.1\r\nHost: ",
            "POST /login HTTP/1.1\r\nHost: t\r\nOrigin: https://t\r\nContent-Length: 9\r\n\r\n",
        ]:
            links.append(stack.enter_context(dial(endpoint)))
            links[-1].sendall(said.encode())
        for link in links:
            link.settimeout(20)  # less than any other limit
            with suppress(ConnectionError, ssl.SSLEOFError):
                assert link.recv(1) == b""
        assert session.ping().wait(PATIENCE_SECONDS)


def test_more_silent_strangers_than_the_server_has_descriptors_keep_nobody_out(rig):
    endpoint = serve_after(rig, "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))")
    with ExitStack() as stack:
        session = stack.enter_context(websocket(endpoint, SESSION_PATH))
        for _ in range(300):
            stack.enter_context(socket.create_connection(split_address(endpoint.addresses[0])))
        assert ask(endpoint, "POST", f"{API}/jobs", {"command": ["true"]})[0] == 200
        assert psutil.Process(rig.server_pid).num_fds() < 120
        assert session.ping().wait(PATIENCE_SECONDS)


def test_a_revoked_user_with_a_large_job_is_told_why(site):
    alice = site.user("alice")
    site.client.revoke_token("alice")
    with pytest.raises(taskyard.Unauthorized, match="revoked"):
        alice.submit(["echo", "{}"], each=["x" * 50_000] * 400)


def test_plain_http_gets_no_answer(site):
    address = split_address(parse_endpoint(site.token("alice")).addresses[0])
    with socket.create_connection(address, PATIENCE_SECONDS) as link, suppress(ConnectionResetError):
        link.sendall(f"GET {API}/server HTTP/1.1\r\nHost: t\r\n\r\n".encode())
        assert b"HTTP" not in link.recv(4096)


def certificate(path, host, issuer=None):
    """Writes PATH.crt and PATH.key. With no issuer it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host)])
    issuer_name, issuer_key = issuer or (name, key)
    builder = x509.CertificateBuilder(issuer_name, name, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + timedelta(days=1))
    builder = builder.add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
    pem = serialization.Encoding.PEM
    path.with_suffix(".crt").write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.with_suffix(".key").write_bytes(private)
    return name, key


def test_no_token_goes_to_a_server_with_another_certificate(site, tmp_path):
    certificate(tmp_path / "fake", "localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "fake.crt", tmp_path / "fake.key")
    heard = []

    def impersonate():
        for _ in range(2):
            heard.append(b"")
            with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as link:
                heard[-1] = link.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=impersonate, daemon=True)).start()
        join = with_token(site.token("alice"), "secret", addresses=(f"127.0.0.1:{listener.getsockname()[1]}",)).text()
        machine, trusting = site.machine("m"), {"SSL_CERT_FILE": str(tmp_path / "fake.crt")}
        for command in (["login", join], ["worker", "--gpus", "none", "--join", join]):
            assert (
                "certificate is not the one in the join string" in machine.cli(*command, status=1, env=trusting).stderr
            )
        thread.join(PATIENCE_SECONDS)
    assert heard == [b"", b""]


@pytest.mark.slow
def test_an_operators_certificate_is_pinned_and_may_be_renewed_by_its_authority(rig):
    authority = certificate(rig.dir / "ca", "authority")
    certificate(rig.dir / "own", "localhost", authority)
    chain = rig.dir / "own.crt"
    chain.write_bytes(b"\xef\xbb\xbfBag Attributes\r\n" + chain.read_bytes().replace(b"\n", b"\r\n"))
    for key, said in (
        ("ca.key", "key values mismatch"),
        ("own.crt", "holds no unencrypted key"),
        ("no", "cannot read"),
    ):
        assert said in rig.cli("server", "start", "--tls-cert", "own.crt", "--tls-key", key, status=2).stderr
    site = Site(rig).start("--tls-cert", "own.crt", "--tls-key", "own.key", listen="localhost:0")
    joined = {"TASKYARD_SERVER": site.token("alice")}
    trusting = joined | {"SSL_CERT_FILE": str(rig.dir / "ca.crt")}
    rig.cli("ls", env=joined)

    certificate(rig.dir / "own", "localhost", authority)
    rig.cli("server", "restart")
    assert "certificate" in rig.cli("ls", env=joined, status=1).stderr
    rig.cli("ls", env=trusting)
    rig.add_worker("w", "--gpus", "none", env=trusting)

    certificate(rig.dir / "own", "elsewhere", authority)
    rig.cli("server", "restart")
    assert "certificate" in rig.cli("ls", env=trusting, status=1).stderr

    rig.cli("server", "restart", "--tls-cert", "none")
    assert not parse_endpoint(join := site.token("bob")).authorities
    assert taskyard.Client(join).identity().user == "bob"
