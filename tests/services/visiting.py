"""Ways for a test to start services and to send them requests."""

import json
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.rig import PATIENCE_SECONDS

PROGRAM = [sys.executable, str(Path(__file__).with_name("site_program.py")), "{port}"]


def start(rig, name="web", version="1", command=None, **options):
    environment = {"TASKYARD_HOME": rig.home.path}  # by which the rig finds its processes
    options = {"cwd": rig.dir, "env": environment, "cpus": 0.5, "wait": True} | options
    return rig.client.start_service(name, command or [*PROGRAM, version], **options)


def forward(rig, *arguments):
    """Start `taskyard forward`, and return its port."""
    process = rig.spawn("forward", *arguments, stdout=subprocess.PIPE, text=True)
    url = process.stdout.readline()
    assert url.startswith("http://127.0.0.1:")
    return int(url.rpartition(":")[2])


def connection_to(port):
    return closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS))


def ask(connection, path="/", body=None, status=200, **headers):
    """Send a GET, or a POST with a body, and return the decoded answer."""
    connection.request("GET" if body is None else "POST", path, body, headers)
    response = connection.getresponse()
    content = response.read()
    assert response.status == status, content
    return json.loads(content)


def ask_once(port, *arguments, **options):
    with connection_to(port) as connection:
        return ask(connection, *arguments, **options)


@contextmanager
def steady_requests(port, clients=3, body=b"{}"):
    """Keep sending requests while the block runs, and yield the list of answers. Any failure fails the test."""
    answers, failures, is_over = [], [], threading.Event()

    def keep_asking():
        try:
            with connection_to(port) as connection:
                while not is_over.wait(0.005):
                    answers.append(ask(connection, body=body))
        except BaseException as failure:
            failures.append(failure)

    threads = [threading.Thread(target=keep_asking) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
        assert not failures
