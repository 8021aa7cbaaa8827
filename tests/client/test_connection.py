"""Requests whose answers are lost on the way."""

import socket
import threading
from contextlib import suppress

import pytest

import taskyard
from taskyard.model.protocol import API
from taskyard.system.home import connect, short_address


@pytest.fixture
def loses_first_answer(rig):
    """A client behind a relay, which loses the answer to the first request that submits or changes a job."""
    rig.start(worker=False)
    path, lost = str(rig.dir / "relay.sock"), []

    def pass_on(client):
        with client, client.makefile("rb") as request, connect(rig.home.socket) as server:
            head = b"".join(iter(request.readline, b"\r\n"))
            length = int(head.partition(b"Content-Length: ")[2].split()[0])
            server.sendall(head + b"\r\n" + request.read(length))
            answer = b"".join(iter(lambda: server.recv(65536), b""))
            if not lost and head.startswith(f"POST {API}/jobs".encode()):
                lost.append(answer)
            else:
                client.sendall(answer)

    def relay():
        with suppress(OSError):  # the listener has been shut down
            while True:
                pass_on(listener.accept()[0])

    with socket.socket(socket.AF_UNIX) as listener:
        with short_address(path) as address:
            listener.bind(address)
        listener.listen()
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield taskyard.Client(f"unix:{path}")
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
    assert lost


def test_a_submission_is_sent_again_and_makes_one_job(rig, loses_first_answer):
    assert loses_first_answer.submit(["true"]).id == 1
    assert len(rig.client.jobs()) == 1


def test_a_request_that_must_not_act_twice_is_not_sent_again(rig, loses_first_answer):
    job = rig.submit(["true"])
    job.cancel()
    with pytest.raises(taskyard.Unavailable, match="Check the outcome"):
        loses_first_answer.retry(job)
    assert loses_first_answer.show(job).state == "waiting"
