"""What is said when none of the addresses in a join string leads to its server."""

import socket
import subprocess

import pytest
from msgspec.structs import replace

from taskyard.model.messages.endpoint import parse_endpoint

# The name is too long for a DNS query, so the lookup fails without one.
UNRESOLVABLE = ".".join(["x" * 63] * 5) + ":7477"
WRONG = "its certificate is not the one in the join string"


@pytest.fixture
def wrong_pin(site):
    return replace(parse_endpoint(site.token("alice")), fingerprint="0" * 64)


@pytest.mark.parametrize("command", [["login"], ["worker", "--gpus", "none"]], ids=["login", "worker"])
def test_the_error_of_each_address_is_given(site, wrong_pin, command):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        (real,), closed = wrong_pin.addresses, f"127.0.0.1:{unheard.getsockname()[1]}"
        join = replace(wrong_pin, addresses=(real, UNRESOLVABLE, closed)).text()
        process = site.machine("m").spawn(*command, env={"TASKYARD_JOIN": join}, stderr=subprocess.PIPE, text=True)
        said = next(line for line in process.stderr if real in line)
    assert f"{real}: {WRONG}; {UNRESOLVABLE}: " in said
    assert f"{closed}: Connection refused" in said


def test_a_worker_gives_up_if_every_address_has_the_wrong_certificate(site, wrong_pin):
    (real,) = wrong_pin.addresses
    alias = real.replace("127.0.0.1", "localhost")
    join = replace(wrong_pin, addresses=(real, alias)).text()
    said = site.machine("m").cli("worker", "--gpus", "none", "--join", join, status=1).stderr
    assert f"{real}: {WRONG}; {alias}: {WRONG}" in said
