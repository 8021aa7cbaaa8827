"""Every route on PostgreSQL, by a user who is no admin where that is allowed, since more queries run for one."""

import hashlib
import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

import taskyard
from taskyard.model.command.paging import encode_in_parts
from taskyard.model.command.spec import JobSpec
from taskyard.model.protocol import API
from taskyard.server.main import OPERATIONS
from taskyard.transport.dialling import dial
from tests.rig import kill, until

BLOB = b"\0\xff"
FINISHED, HELD, RUNNING, CALLS = 1, 2, 3, 4


def ask(rig, method, path, body=None):
    with closing(HTTPConnection("taskyard")) as connection:
        connection.sock = dial(rig.client.endpoint)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, rig.client.endpoint.headers())
        answer = connection.getresponse()
        return answer.status, answer.read()


@pytest.mark.slow
def test_every_route_works_on_postgresql(pair):
    pair.first.disable_ssh()
    owner, alice = pair.start_first().first, pair.site.user("alice")
    worker = alice.add_worker("w", "--cpus", 4, "--gpus", "none")
    failing = alice.submit(["sh", "-c", r"printf '{}\0\n'; [ {} != b ]"], each=["a", "b", "\udcff"], name="é", key="k")
    assert failing.wait(60) == "failed"
    alice.submit(["true"], hold=True, after_any=[str(FINISHED)], array="1-1000")
    alice.wait_for(alice.submit(["sh", "-c", "trap '' USR1; cat"], stdin=True), "running")
    with taskyard.Executor(client=alice.client, detach=True) as executor:
        executor.submit(bytes, 2**21)
    assert alice.client.job(CALLS).results(60) == [bytes(2**21)]
    context = alice.client.deploy(taskyard.context(dict)(), replicas=1).id
    blob = hashlib.sha256(BLOB).hexdigest()

    unvisited = {(operation.method, operation.path.removeprefix(API)) for operation in OPERATIONS}

    def visit(method, path, body=None, *, query="", by=alice, **names):
        unvisited.discard((method, path))
        names = {"id": FINISHED, "ids": FINISHED, "name": "w", "token": "alice", "blob": blob} | names
        status, content = ask(by, method, f"{API}{path.format(**names)}?{query}", body)
        assert status == 200, (method, path, content)
        return content

    visit("PUT", "/blobs/{blob}", BLOB)
    assert visit("GET", "/blobs/{blob}") == BLOB
    visit("GET", "/jobs/{id}/results", id=CALLS)
    visit("GET", "/jobs/{id}/why", id=HELD)
    visit("POST", "/estimate", {"command": ["true"], "after": [str(FINISHED)]})
    for path, query, expected in [
        ("/jobs", "user=alice&queue=default&state=failed", b'"failed": 1'),
        ("/jobs", "user=%00", b"[]"),
        ("/jobs", "select=last,name=*,state=failed", b'"id": 1'),
        ("/jobs/{id}/submission", "", b'"each": ["a", "b", '),
        ("/jobs/{id}", "failed=true&env=true", b'"exit_code": 1'),
        ("/jobs/{id}/output", "tail=1&order=ended", b'"data"'),
        ("/jobs/{id}/output/frames", "failed=true", b"b\0\n"),
        ("/jobs/{id}/tasks", "failed=true", b'"item": "b"'),
        ("/jobs/{id}/map", "", b'"succeeded": 1'),
        ("/search", "text=%C3%89", b'"id": 1'),
        ("/search", "state=failed", b'"id": 1'),
        ("/search", "queue=default&user=alice", b'"id": 2'),
        ("/usage", "", b'"alice"'),
    ]:
        assert expected in visit("GET", path, query=query), path
    visit("PUT", "/pieces", {"pieces": ["AP8="]})
    assert json.loads(visit("POST", "/pieces/missing", {"names": [blob]}))["names"] == []
    code = {"project": {"root": "L3A=", "version": "0" * 16, "diff": blob}}
    coded = json.loads(visit("POST", "/jobs", {"command": ["true"], "hold": True, "code": code}))["id"]
    written = {"folder": "0" * 16, "files": [{"path": "eA==", "digest": blob, "size": 2, "pieces": [blob]}]}
    visit("POST", "/jobs/{id}/files", written, id=coded)
    assert blob.encode() in visit("GET", "/jobs/{id}/files", id=coded)
    assert b"AP8=" in visit("GET", "/jobs/{id}/diff", id=coded)
    assert b"AP8=" in visit("POST", "/jobs/{id}/pieces", {"names": [blob]}, id=coded)
    assert visit("GET", "/resumable-calls", query="name=x").strip() == b"[]"
    visit("POST", "/resumable-calls/drop", {"name": "x"})
    visit("POST", "/jobs/{id}/release-results", {"starts": [0]}, id=CALLS)
    for method, path in sorted(unvisited):
        if method == "GET":
            visit(method, path, by=owner)

    visit("POST", "/jobs", {"command": ["true"], "cwd": "/", "after": [str(HELD)]})
    paged = encode_in_parts(JobSpec(command=["true"], each=["a"] * 600, hold=True))
    visit("POST", "/paged/estimate", paged)
    assert list(alice.client.submission(json.loads(visit("POST", "/paged/jobs", paged))["id"]).spec.each) == ["a"] * 600
    schedule = alice.submit(["true"], every="@yearly").id
    for action in ("pause", "resume"):
        visit("POST", f"/schedules/{{id}}/{action}", id=schedule)
    visit("DELETE", "/schedules/{id}", id=schedule)
    visit("PUT", "/notifications/default", {"targets": []})
    visit("PUT", "/notifications/mail", {"mail": None}, by=owner)
    visit("POST", "/jobs/{ids}/update", {"cpus": 64}, ids=HELD)
    for action in ("release", "hold", "cancel"):
        visit("POST", f"/jobs/{{ids}}/{action}", ids=HELD)
    for action in ("pause", "release"):
        visit("POST", f"/jobs/{{ids}}/{action}", ids=RUNNING)
    visit("POST", "/jobs/{ids}/signal", {"signal": "CONT"}, ids=RUNNING)
    visit("POST", "/jobs/{id}/input", {"offset": 0, "data": "AP8=", "end": True}, id=RUNNING)
    assert (alice.client.job(RUNNING).wait(60), alice.client.job(RUNNING).logs()) == ("succeeded", BLOB)
    for action in ("retry", "requeue"):
        visit("POST", f"/jobs/{{ids}}/{action}")
        assert failing.wait(60) == "failed"
    assert failing.logs() == b"a\0\nb\0\n\xff\0\n"
    visit("POST", "/contexts/{id}/deploy", {"replicas": 0}, id=context)
    for action in ("drain", "resume"):
        visit("POST", f"/workers/{{name}}/{action}")
    for action in ("drain", "resume"):
        visit("POST", f"/hosts/{{host}}/{action}", host=alice.client.workers()[0].host, by=owner)
    visit("POST", "/bookings", {"machine": "w", "until": "1h"}, by=owner)
    (booking,) = alice.client.bookings()
    visit("DELETE", "/bookings/{booking}", booking=booking.id, by=owner)
    alice.client.start_service("web", ["sleep", "999"])
    assert json.loads(visit("POST", "/services/stop", {"name": "web"}))["jobs"]
    visit("POST", "/hosts", {"destination": "127.0.0.1"}, by=owner)
    assert b'"127.0.0.1"' in visit("GET", "/hosts", by=owner)
    visit("POST", "/hosts/{machine}/remove", {"force": True}, machine="127.0.0.1", by=owner)
    visit("PATCH", "/settings", {"values": {"max_memory_percent": 99}}, by=owner)
    visit("POST", "/tokens", {"name": "bob"}, by=owner)
    visit("GET", "/tokens/{token}", token="bob", by=owner)
    visit("POST", "/tokens/{token}/rotate", token="bob", by=owner)
    visit("DELETE", "/tokens/{token}", token="bob", by=owner)
    assert json.loads(visit("GET", "/server/disk", by=owner))["database"] > 0
    visit("POST", "/server/backup", {"path": str(owner.dir / "copy.db")}, by=owner)
    visit("POST", "/jobs/{id}/retire-runners", {"jobs": [CALLS]}, id=CALLS)
    visit("POST", "/jobs/{ids}/prune", ids=RUNNING)
    assert alice.client.job(RUNNING).show().pruned
    assert json.loads(visit("POST", "/prune", {"older_than": "0s"}, by=owner))["jobs"] >= 3
    assert not list(pair.files.glob(f"output/0/{FINISHED}.*"))
    kill(worker.pid)
    until(lambda: ask(alice, "DELETE", f"{API}/workers/w")[0] in (200, 404))
    assert unvisited == {("DELETE", "/workers/{name}")}
