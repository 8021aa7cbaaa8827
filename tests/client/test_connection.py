"""Requests whose answers are lost on the way."""

import socket
import threading

import pytest

import taskyard
from taskyard.system.home import connect, short_address


@pytest.fixture
def loses_first_answer(rig):
    """A client behind a relay, which passes two requests on and the answer to only the second."""
    rig.start(worker=False)
    path = str(rig.dir / "relay.sock")

    def relay():
        for answered in (False, True):
            with listener.accept()[0] as client, client.makefile("rb") as request, connect(rig.home.socket) as server:
                head = b"".join(iter(request.readline, b"\r\n"))
                length = int(head.partition(b"Content-Length: ")[2].split()[0])
                server.sendall(head + b"\r\n" + request.read(length))
                answer = b"".join(iter(lambda: server.recv(65536), b""))
                client.sendall(answer * answered)

    with socket.socket(socket.AF_UNIX) as listener:
        with short_address(path) as address:
            listener.bind(address)
        listener.listen()
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield taskyard.Client(f"unix:{path}")
        thread.join()


def test_a_submission_is_sent_again_and_makes_one_job(rig, loses_first_answer):
    assert loses_first_answer.submit(["true"]).id == 1
    assert len(rig.client.jobs()) == 1


def test_a_request_that_must_not_act_twice_is_not_sent_again(rig, loses_first_answer):
    job = rig.submit(["true"])
    job.cancel()
    with pytest.raises(taskyard.Unavailable, match="Check the outcome"):
        loses_first_answer.retry(job)
    assert loses_first_answer.show(job).state == "waiting"
