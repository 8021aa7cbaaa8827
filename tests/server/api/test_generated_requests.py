"""Requests that schemathesis makes from the OpenAPI file, valid and not, meet no server error.

They go to the server's socket and nowhere else. Nothing that they submit can run, since the server has no worker and
`_confine` lets no pool be set. Its `ssh` is disabled, so a machine that they add is never contacted. To explore for
longer, set TASKYARD_TEST_EXAMPLES, as for `tests/fuzzing.py`.
"""

import os
from contextlib import closing
from http.client import HTTPConnection

import pytest
import requests
import schemathesis
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.configuration.pool_settings import POOL_SETTINGS
from taskyard.model.configuration.settings import QUEUE_SETTINGS, SETTINGS
from taskyard.model.protocol import API
from taskyard.system.home import connect
from tests.fuzzing import examples
from tests.server.plain_http import ask

# The file calls these mere strings, and nearly all random ones are refused at the door.
IN_PATHS = {"id": ["1", "1.2", "2", "3", "4", "last"], "blob": ["0" * 64], "name": ["w"], "token": ["a"]}
IN_PATHS["ids"] = [*IN_PATHS["id"], "1-9", "all"]
IN_PATHS["machine"] = IN_PATHS["host"] = IN_PATHS["booking"] = ["1", "a"]
TEXTS = st.sampled_from(
    ["1", "2.0", "1-3", "last", "4G", "1024P", "1ms", "99w", "USR1", "a", "default", "/{}", "\udcff"]
)
NUMBERS = st.sampled_from([0, 1, 2, 10**4, 10**9, 2**31, 2**63, 10**400])
KEYS = st.sampled_from(
    [*SETTINGS, *(f"queues.a.{key}" for key in QUEUE_SETTINGS), *(f"pools.a.{k}" for k in POOL_SETTINGS)]
)


@pytest.fixture
def rig(rig):
    rig.disable_ssh()
    return rig


def _likelier(draw, value):
    """With some of its strings and integers replaced by ones that mean something."""
    if isinstance(value, dict):
        return {key: _likelier(draw, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_likelier(draw, each) for each in value]
    return draw({str: TEXTS, int: NUMBERS}.get(type(value), st.nothing()) | st.just(value))


def _past_the_door(draw, case):
    case.path_parameters = {name: draw(st.sampled_from(IN_PATHS[name])) for name in case.path_parameters or ()}
    if not isinstance(case.body, dict):
        return
    if len(case.body) > 3:
        kept = draw(st.sets(st.sampled_from(sorted(case.body)), min_size=1, max_size=3))
        case.body = {key: case.body[key] for key in sorted(kept)}
    case.body = _likelier(draw, case.body)
    if case.path == f"{API}/jobs":
        case.body = {"command": ["true"]} | case.body
    if isinstance(case.body.get("values"), dict):
        case.body["values"] = {draw(KEYS): draw(TEXTS | st.just(each)) for each in case.body["values"].values()}


def _confine(case, folder):
    """No pool, no target of a notification, no file outside the folder, and no waiting."""
    if isinstance(case.query, dict) and "wait" in case.query:
        case.query["wait"] = 0.001
        if "seen" in case.query:
            case.query["seen"] = f"not {case.query['seen']}"  # the true counts would make the wait longer
    if not isinstance(case.body, dict):
        return
    if case.path.endswith("/input"):
        case.body["wait"] = 0.001
    for field, nobody in {"notify": ["none"], "targets": [], "mail": None}.items():
        if field in case.body:
            case.body[field] = nobody
    if isinstance(values := case.body.get("values"), dict):
        case.body["values"] = {key: value for key, value in values.items() if "pool" not in key.lower()}
    if isinstance(path := case.body.get("path"), str):
        case.body["path"] = f"{folder}/copy{path.replace('/', '')}"


def _send(rig, case):
    # A generated case checks its changed parts against the schema, which fails for text that is not UTF-8.
    fields = "path_parameters", "query", "headers", "body", "media_type"
    unchecked = case.operation.Case(**{field: getattr(case, field) for field in fields})
    parts = unchecked.as_transport_kwargs(base_url="http://taskyard")
    request = requests.Request(**parts).prepare()
    with closing(HTTPConnection("taskyard")) as connection:
        connection.sock = connect(rig.home.socket)
        connection.sock.settimeout(60)
        connection.request(request.method, request.path_url, request.body, request.headers)
        answer = connection.getresponse()
        return answer.status, answer.read()


@pytest.mark.slow
@pytest.mark.timeout(0 if "TASKYARD_TEST_EXAMPLES" in os.environ else 180)
def test_no_generated_request_meets_a_server_error(site, monkeypatch):
    rig, answered = site.rig, set()
    monkeypatch.chdir(rig.dir)  # for the caches of schemathesis
    python = {"executable": "/none", "version": "3.11", "detach": True}
    replicas = {"replicas": {"key": "0" * 64, "load": "0" * 64}}
    ask(rig, "PUT", f"/blobs/{'0' * 64}", b"x")
    jobs = {"command": ["true"], "array": "1-3"}, {"command": ["cat"], "stdin": True}
    for job in (*jobs, {"python": python}, {"python": python | replicas}):
        assert ask(rig, "POST", "/jobs", job)[0] == 200
    description = ask(rig, "GET", "/openapi.json")[1]
    del description["security"]  # the socket asks for no token
    operations = [found.ok() for found in schemathesis.openapi.from_dict(description).get_all_operations()]

    for operation in sorted(operations, key=lambda each: each.path.endswith(("cancel", "prune"))):
        cases = st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode])

        @examples(15)
        @given(cases, st.booleans(), st.data())
        def check(case, as_it_is, data):
            if not as_it_is:
                _past_the_door(data.draw, case)
            _confine(case, rig.dir)
            status, answer = _send(rig, case)
            assert status < 500, f"{answer}\n{rig.logs()[-3000:]}"
            if status == 200:
                answered.add(case.operation.label)

        check()
    assert len(answered) > 0.6 * len(operations), "too few requests get as far as their route"
    assert (rig.client.workers(), rig.client.pools()) == ([], [])
