"""Every route and every message type, tried by everyone who must not get at what is alice's.

What is open to more than owners and admins is listed here, apart from the server's own rules. So a new route fails
until it has a rule, and one that is open to all users fails until it is named below.
"""

import asyncio
import base64
import hashlib
import json
import re
from contextlib import ExitStack
from types import SimpleNamespace
from typing import get_args
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace
from starlette.routing import WebSocketRoute
from websockets.exceptions import InvalidStatus

import taskyard
from taskyard.client.calls import contexts
from taskyard.model import api, calls
from taskyard.model.blob_names import RESULT_PREFIX
from taskyard.model.command.paging import encode_in_parts
from taskyard.model.command.python_spec import PythonSpec, ReplicaSpec
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import Forbidden, NotFound
from taskyard.model.messages import tunnels, wire
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.messages.wire_use import CpuDemand, Figures, Sample, UseReport
from taskyard.model.protocol import API, SESSION_PATH, WORKER_PATH
from taskyard.model.states import Cause
from taskyard.server.main import OPERATIONS, application
from taskyard.server.services import address
from taskyard.transport.tunnel import dial, open_tunnel
from taskyard.web import app as web
from tests.access.peers import ask, hello, orders_until, receive, send, websocket, with_token
from tests.access.site import Site
from tests.rig import Rig, until

SECRET = "hunter2"
CONTENT = f"{SECRET} in a blob".encode()
BLOB = hashlib.sha256(CONTENT).hexdigest()
COMMAND, CALLS, CONTEXT = 1, 2, 3  # alice's jobs

FOR_ANY_TOKEN = {"GET /server", "GET /identity", "GET /openapi.json"}
FOR_ANY_USER = FOR_ANY_TOKEN | {
    *("POST /jobs", "GET /jobs", "GET /jobs/{id}", "GET /jobs/{id}/why", "GET /jobs/{ids}/progress"),
    *("POST /estimate", "POST /paged/jobs", "POST /paged/estimate"),
    *("GET /workers", "GET /queues", "GET /contexts", "PUT /blobs/{blob}"),
    *("POST /pieces/missing", "PUT /pieces"),
    *(
        "GET /search",
        "GET /jobs/{id}/tasks",
        "GET /jobs/{id}/map",
        "GET /machines",
        "GET /waiting",
        "GET /levels",
        "GET /usage",
        "GET /running",
        "GET /jobs/{id}/usage",
        "GET /metrics",
    ),
    *("GET /resumable-calls", "POST /resumable-calls/drop"),
    *("GET /history", "GET /history/setup", "GET /pools", "GET /tasks", "GET /hosts"),
    *("GET /services", "GET /bookings"),
    *("GET /schedules", "GET /notifications", "PUT /notifications/default"),
}
SOCKETS = {WORKER_PATH, SESSION_PATH, tunnels.CLIENT_PATH, tunnels.WORKER_END_PATH, address.PATH}
FOR_ANYONE = {"/healthz", "/static/{file}", "/login", "/logout", "/{rest:path}"}
PAGES = [(method, path) for method, path, _ in web.PAGES] + [("GET", "/metrics")]
PAGES_FOR_THE_OWNER = {"GET /jobs/{id}/output", "POST /jobs/{id}/{action}", "POST /workers/{name}/{action}"}


def label(operation):
    return f"{operation.method} {operation.path.removeprefix(API)}"


every_route = pytest.mark.parametrize("operation", OPERATIONS, ids=label)


def python_job(**python):
    return JobSpec(python=PythonSpec(executable=f"/{SECRET}/python", version="3.11", **python))


def take_a_task(link, name):
    send(link, hello(name))
    return orders_until(link, wire.Assign)[-1]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Alice has a command that runs on her worker `hers`, with input and output; calls; and a context."""
    with ExitStack() as stack:
        stack.callback((rig := Rig(tmp_path_factory.mktemp("walk"))).close)
        stack.callback((site := Site(rig).start(unreachable_after="1h", lost_after="2h")).close)
        alice, bob = site.user("alice"), site.user("bob")
        hers = stack.enter_context(websocket(alice.client.endpoint, WORKER_PATH))
        spec = JobSpec(command=["echo", SECRET, "{}"], each=[SECRET], env={"K": SECRET}, cwd=f"/{SECRET}", stdin=True)
        alice.client.submit_spec(spec)
        alice.client.send_input(COMMAND, api.InputChunk(offset=0, data=SECRET.encode()))
        key = take_a_task(hers, "hers").id, 0
        send(hers, wire.Report(1, [wire.Started(key, 1.0)], [wire.Output(key, wire.STDOUT, 0, SECRET.encode())]))
        orders_until(hers, wire.Ack)

        assert ask(alice.client.endpoint, "PUT", f"{API}/blobs/{BLOB}", CONTENT)[0] == 200
        alice.client.submit_spec(python_job(detach=True))
        alice.client.submit_spec(python_job(replicas=ReplicaSpec(key=BLOB, load=BLOB, keep="1h", call=SECRET)))
        alice.client.pin(CONTEXT, 1, detach=True)
        orders_until(hers, wire.Assign)
        session = stack.enter_context(websocket(alice.client.endpoint, SESSION_PATH))
        send(session, calls.Attach(CALLS))
        send(session, calls.Append(CALLS, 0, [SECRET.encode()], [BLOB]))
        assert receive(session, calls.ToClient) == calls.Appended(CALLS, 1)
        orders_until(hers, wire.Assign)

        his = stack.enter_context(websocket(bob.client.endpoint, WORKER_PATH))
        bob.client.submit(["true"])
        credential = parse_endpoint(take_a_task(his, "his").credential).token
        alice.client.start_service("web", ["echo", SECRET], replicas="0-1", users=[SECRET])
        revoked = parse_endpoint(site.token("old", "admin"))
        assert ask(revoked, "GET", f"{API}/tokens")[0] == 200
        site.client.revoke_token("old")
        strangers = {
            "no token": with_token(alice.join, ""),
            "a revoked token": revoked,
            "a made-up token": with_token(alice.join, "0" * 48),
            "a forged credential": with_token(alice.join, f"{COMMAND}.{credential.partition('.')[2]}"),
        }
        workers = {
            "a machine's token": parse_endpoint(site.token("box", "worker")),
            "a worker token of alice's": parse_endpoint(site.token("alice-box", "worker", "alice")),
        }
        users = {"bob": bob.client.endpoint, "bob's task": with_token(alice.join, credential)}
        site.client.reserve("hers", start="50d", until="51d", user="alice")
        yield SimpleNamespace(site=site, alice=alice, key=key, strangers=strangers, workers=workers, users=users)
        assert "Traceback" not in rig.logs()


@pytest.fixture(autouse=True)
def _nothing_of_alices_changes(scene):
    def state():
        client = scene.alice.client
        jobs = [client.show(job, env=True) for job in (COMMAND, CALLS, CONTEXT)]
        tokens = scene.site.client.tokens()
        return (
            jobs,
            client.job(COMMAND).logs(),
            client.contexts(),
            client.services(),
            replace(scene.site.rig.worker("hers"), bookings=[]),  # those count the seconds down
            [booking.id for booking in client.bookings()],
            tokens,
        )

    before = state()
    assert before[1] == SECRET.encode()
    yield
    assert state() == before


def attempt(endpoint, operation, query=""):
    job = CONTEXT if "/contexts/" in operation.path else CALLS if operation.path.endswith("/results") else COMMAND
    values = {"id": job, "ids": job, "blob": BLOB, "name": "hers", "token": "alice", "host": "hers", "booking": 1}
    path = re.sub(r"{(\w+)}", lambda found: str(values.get(found[1], "x")), operation.path)
    bodies = {
        "POST /estimate": {"command": ["true"]},
        "POST /jobs": {"command": ["true"], "hold": True},
        "PUT /blobs/{blob}": b"other content",
    }
    paged = encode_in_parts(JobSpec(command=["true"], each=["a"], hold=True))
    bodies |= dict.fromkeys(["POST /paged/jobs", "POST /paged/estimate"], paged)
    bodies["PUT /notifications/default"] = {"targets": []}
    bodies["POST /services/stop"] = {"name": "alice/web"}
    bodies |= {"POST /pieces/missing": {"names": []}, "PUT /pieces": {"pieces": []}}
    bodies["POST /resumable-calls/drop"] = {"name": "hers"}
    query = query or ("?name=hers" if label(operation) == "GET /resumable-calls" else "")
    return ask(endpoint, operation.method, path + query, bodies.get(label(operation)))


def has_secret(body):
    return SECRET.encode() in body or base64.b64encode(SECRET.encode()) in body


def test_every_route_has_a_rule_and_is_walked():
    assert [label(operation) for operation in OPERATIONS if operation.rule is None] == []
    assert FOR_ANY_USER - set(map(label, OPERATIONS)) == set()
    routes = application(MagicMock()).routes
    assert {route.path for route in routes if isinstance(route, WebSocketRoute)} == SOCKETS
    walked = {operation.path for operation in OPERATIONS} | {path for _, path in PAGES}
    assert {route.path for route in routes} - SOCKETS - FOR_ANYONE == walked


def visit(endpoint, method, path, job=COMMAND):
    path = path.format(id=job, name="hers", action="cancel" if "{id}" in path else "drain")
    return ask(endpoint, method, path, headers={"Origin": "https://taskyard"})


@pytest.mark.parametrize(("method", "path"), PAGES)
def test_a_page_shows_and_does_only_what_the_api_would(scene, method, path):
    for who, endpoint in (scene.strangers | scene.workers).items():
        status, body = visit(endpoint, method, path)
        assert (status, b"alice" in body) == (403 if path == "/metrics" and who in scene.workers else 401, False), who
    for who, endpoint in scene.users.items():
        for job in (COMMAND, f"{COMMAND}.0", CALLS, CONTEXT):
            status, body = visit(endpoint, method, path, job)
            assert (status, has_secret(body)) == (403 if f"{method} {path}" in PAGES_FOR_THE_OWNER else 200, False), who


@pytest.mark.parametrize("path", ["/jobs/1", "/jobs/1.0", "/jobs/1/output", "/jobs/2"])
def test_her_own_pages_do_show_the_secrets(scene, path):
    assert has_secret(visit(scene.alice.client.endpoint, "GET", path)[1])


@every_route
def test_a_route_refuses_all_without_a_valid_token(scene, operation):
    for who, endpoint in scene.strangers.items():
        status, body = attempt(endpoint, operation)
        assert status == 401, who
        assert b"token" in body


@every_route
def test_a_route_gives_a_workers_token_nothing(scene, operation):
    expected = 200 if label(operation) in FOR_ANY_TOKEN else 404 if label(operation) == "GET /blobs/{blob}" else 403
    for who, endpoint in scene.workers.items():
        status, body = attempt(endpoint, operation)
        assert (status, has_secret(body)) == (expected, False), who


@every_route
def test_a_route_gives_another_user_only_what_is_public(scene, operation):
    special = {"GET /blobs/{blob}": 404, "PUT /blobs/{blob}": 400}  # as if it were not there; not what it is named
    expected = special.get(label(operation), 200 if label(operation) in FOR_ANY_USER else 403)
    for who, endpoint in scene.users.items():
        if who == "bob" and "/hosts/{host}/" in operation.path:  # he may drain his own worker there, and hers stays
            assert [each["name"] for each in json.loads(attempt(endpoint, operation)[1])] == ["his"]
            continue
        status, body = attempt(endpoint, operation)
        assert (status, has_secret(body)) == (expected, False), who


@every_route
def test_a_route_lets_in_the_owner_or_else_an_admin(scene, operation):
    """A request that is let in gets as far as its unknown field, and so changes nothing."""
    is_hers = label(operation) in FOR_ANY_USER or re.search(
        r"{(ids?|blob|host|booking)}|/workers/{name}|/services/stop", operation.path
    )
    assert attempt(scene.alice.client.endpoint, operation, "?unknown=1")[0] == (400 if is_hers else 403)
    assert attempt(scene.site.client.endpoint, operation, "?unknown=1")[0] == 400


@pytest.mark.parametrize("path", ["/jobs/1", "/jobs/1?env=true", "/jobs/1/output", "/jobs/2", f"/blobs/{BLOB}"])
def test_the_owner_and_admins_do_see_the_secrets(scene, path):
    for client in (scene.alice.client, scene.site.client):
        assert has_secret(ask(client.endpoint, "GET", API + path)[1])


def test_the_arguments_of_her_context_are_in_no_name_that_others_see(scene):
    spec, _ = contexts.replica_spec([taskyard.context()(max)(SECRET, key=SECRET)])
    assert (spec.name, spec.python.replicas.call) == ("max", f"max('{SECRET}', key='{SECRET}')")
    assert [context.name for context in scene.alice.client.contexts()] == [SECRET]  # which the walk looks for


@pytest.mark.parametrize("request_line", ["GET /jobs/1?env=true", "POST /jobs/1-99/cancel", "POST /jobs/last,1.0/hold"])
def test_other_ways_to_name_her_job_are_refused(scene, request_line):
    method, path = request_line.split()
    status, body = ask(scene.users["bob"], method, API + path)
    assert (status, b"belongs to alice" in body) == (403, True)


def test_why_her_attempt_failed_is_hers_too(scene):
    job = scene.alice.client.submit(["true"], on="failing", cwd="/")
    with websocket(scene.alice.client.endpoint, WORKER_PATH) as link:
        key = take_a_task(link, "failing").id, 0
        send(
            link, wire.Report(1, ended=[wire.Ended(key, Cause.LAUNCH_FAILED, 1.0, 2.0, 127, detail=SECRET)], gone=True)
        )
        orders_until(link, wire.Ack)
    for path in ("/history", "/usage", "/metrics", "/search", "/workers"):  # now that they have an end to tell of
        status, body = ask(scene.users["bob"], "GET", API + path)
        assert (status, has_secret(body)) == (200, False), path
    for path in (f"/jobs/{job}", f"/jobs/{job}/tasks", f"/tasks?jobs={job}&since=0"):
        answers = [ask(endpoint, "GET", API + path) for endpoint in (scene.alice.client.endpoint, scene.users["bob"])]
        assert [(status, has_secret(body)) for status, body in answers] == [(200, True), (200, False)], path


def test_another_user_cannot_use_her_context_or_its_code(scene):
    bob = scene.users["bob"]
    python = {"executable": "python", "version": "3.11"}
    assert ask(bob, "POST", f"{API}/jobs", {"python": python | {"context": CONTEXT}})[0] == 403
    assert ask(bob, "POST", f"{API}/jobs", {"python": python | {"replicas": {"key": BLOB, "load": BLOB}}})[0] == 404
    assert ask(bob, "POST", f"{API}/contexts/{CONTEXT}/deploy", {"replicas": 0})[0] == 403


def test_outside_the_api_only_the_health_check_is_public(scene):
    for endpoint in scene.strangers.values():
        assert ask(endpoint, "GET", "/healthz") == (200, b"ok\n")
        assert ask(endpoint, "GET", "/metrics")[0] == 401


def refusal_of(endpoint, path):
    with pytest.raises(InvalidStatus) as refused, websocket(endpoint, path):
        pass
    return refused.value.response.status_code


@pytest.mark.parametrize("path", sorted(SOCKETS))
def test_no_message_can_be_sent_without_a_valid_token(scene, path):
    assert {refusal_of(endpoint, path) for endpoint in scene.strangers.values()} == {401}


def test_a_worker_opens_no_session_and_a_task_attaches_no_worker(scene):
    assert {refusal_of(endpoint, SESSION_PATH) for endpoint in scene.workers.values()} == {403}
    assert refusal_of(scene.users["bob's task"], WORKER_PATH) == 403


def test_her_service_is_reached_neither_at_its_address_nor_by_a_tunnel(scene):
    for callers, expected in ((scene.strangers, 401), (scene.workers, 403), (scene.users, 403)):
        for who, endpoint in callers.items():
            assert ask(endpoint, "POST", "/services/alice/web/")[0] == expected, who
            assert refusal_of(endpoint, "/services/alice/web/socket") == expected, who
    for endpoint in scene.users.values():
        with pytest.raises(Forbidden, match="belongs to alice"):
            asyncio.run(open_tunnel(endpoint, tunnels.ToService("alice/web")))


def test_only_her_tunnels_lead_to_her_task(scene):
    assert {refusal_of(endpoint, tunnels.CLIENT_PATH) for endpoint in scene.workers.values()} == {403}
    for endpoint in scene.users.values():
        with pytest.raises(Forbidden, match="belongs to alice"):
            asyncio.run(open_tunnel(endpoint, tunnels.ToTask(str(COMMAND), tunnels.Port(80))))
    assert refusal_of(scene.users["bob's task"], tunnels.WORKER_END_PATH) == 403
    for endpoint in scene.workers.values():
        with pytest.raises(NotFound, match="nobody waits"):
            asyncio.run(dial(endpoint, tunnels.WORKER_END_PATH, tunnels.WorkerEnd("0" * 48, tunnels.Verdict())))


@pytest.mark.parametrize("kind", get_args(calls.FromClient))
def test_a_session_takes_no_message_about_another_users_job(scene, kind):
    fields = {calls.Attach: (), calls.Close: (), calls.Append: (1, [b"x"]), calls.Delivered: (99,)}[kind]
    for endpoint in scene.users.values():
        with websocket(endpoint, SESSION_PATH) as session:
            for job in (CALLS, CONTEXT):
                send(session, kind(job, *fields))
                answer = receive(session, calls.ToClient)
                assert (type(answer), answer.job, "belongs to alice" in answer.error) == (calls.Closed, job, True)


@pytest.mark.parametrize("kind", get_args(wire.FromWorker))
def test_a_link_takes_no_message_about_another_workers_attempt(scene, kind):
    key = scene.key
    end = wire.Ended(key, Cause.EXITED, 1.0, 2.0, 0)
    for number, endpoint in enumerate([*scene.workers.values(), scene.users["bob"]]):
        name = f"{kind.__name__}-{number}"
        messages = {
            wire.Hello: [hello(name, running=[wire.Started(key, 1.0)], ended=[key])],
            wire.Report: [
                hello(name),
                wire.Report(1, [wire.Started(key, 5.0)], [wire.Output(key, wire.STDOUT, len(SECRET), b"lies")], [end]),
                wire.Report(2, returned=[(key[0], [(0, 1)])]),
            ],
            UseReport: [
                hello(name),
                UseReport("machine", "cores", CpuDemand(), [Sample(key, 1, Figures(9), Figures(9))]),
            ],
            wire.WantInput: [hello(name), wire.WantInput(key, 0), wire.WantInput(key, 0, typed=True)],
            wire.Ready: [hello(name), wire.Ready([key])],
            wire.RunnersRetired: [hello(name), wire.RunnersRetired("hers")],
        }[kind]
        with websocket(endpoint, WORKER_PATH) as link:
            for message in messages:
                send(link, message)
            orders = []
            for report in (wire.Report(8), wire.Report(9, gone=True)):  # input would be sent between the two
                send(link, report)
                while wire.Ack(report.number) not in orders:
                    orders += orders_until(link, wire.Ack)
        assert not [order for order in orders if isinstance(order, wire.Input | wire.Assign)]


@pytest.mark.parametrize("who", ["bob", "a machine's token"])
def test_her_workers_name_cannot_be_taken_even_with_its_journal_id(scene, who):
    with websocket((scene.users | scene.workers)[who], WORKER_PATH) as link:
        send(link, hello("hers"))
        assert "belongs to a worker of alice" in receive(link, wire.Order).error


def test_naming_her_value_in_a_call_or_a_result_does_not_get_it(scene):
    bob = scene.users["bob"]
    python = {"executable": "python", "version": "3.11", "detach": True}
    job = int(re.search(rb"\d+", ask(bob, "POST", f"{API}/jobs", {"python": python, "on": ["thief"]})[1])[0])
    with websocket(bob, SESSION_PATH) as session:
        send(session, calls.Append(job, 0, [b"x"], [BLOB]))
        assert list(session) == []
    with websocket(bob, SESSION_PATH) as session, websocket(bob, WORKER_PATH) as link:
        send(session, calls.Append(job, 0, [b"x"], [], [BLOB]))
        key, own = (take_a_task(link, "thief").id, 0), RESULT_PREFIX.ljust(64, "1")
        assert ask(bob, "PUT", f"{API}/blobs/{own}", b"mine")[0] == 200
        send(link, wire.Report(1, ended=[wire.Ended(key, Cause.EXITED, 1.0, 2.0, 0, values=[b"v"], blobs=[BLOB, own])]))
        until(lambda: ask(bob, "GET", f"{API}/blobs/{own}") == (200, b"mine"), "his own result")
    assert ask(bob, "GET", f"{API}/blobs/{BLOB}")[0] == 404
