"""The HTTP API, as a program other than our client meets it."""

import json
import re
import stat
import subprocess
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate
from starlette.routing import Route

from taskyard.model.api import Update
from taskyard.model.command.spec import JobSpec
from taskyard.model.limits import MAX_BODY_BYTES, MAX_ITEM_BYTES, MAX_TASKS
from taskyard.model.protocol import API
from taskyard.server.main import application
from taskyard.system.home import connect
from tests.end_to_end.test_limits import CAP_BYTES
from tests.rig import Rig
from tests.server.plain_http import ask

TRUE = {"command": ["true"]}


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    """A server that writes nothing by itself: job 1 has finished, job 2 is held, and there is no worker."""
    rig = Rig(tmp_path_factory.mktemp("api"))
    try:
        subprocess.run(["git", "init", "-q", rig.dir], check=True)  # or the jobs would have no diff and no files
        rig.start(worker=False, max_memory_percent=100)
        worker = rig.add_worker("w", "--cpus", 1, "--gpus", "none")
        assert rig.submit(["echo", "{}"], array="1-3").wait(60) == "succeeded"
        rig.submit(["true"], hold=True, array="1-3")
        worker.terminate()
        worker.wait(60)
        rig.cli("server", "restart")  # or it might yet save how busy its first minute was
        yield rig
        assert "Traceback" not in rig.logs()
    finally:
        rig.close()


def on_disk(rig):
    """Not the contents: what matters is whether anything was written at all."""
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in Path(rig.home.store).rglob("*")}


def check_refusal(status, answer):
    assert 400 <= status < 500
    assert 1 <= len(lines := answer["error"].splitlines()) <= 2
    assert all(line.isprintable() and len(line) < 600 for line in lines)


def test_the_description_is_valid_and_covers_every_route(quiet):
    _, description = ask(quiet, "GET", "/openapi.json")
    validate(description)
    described = {(method.upper(), path) for path, methods in description["paths"].items() for method in methods}
    routes = [
        route for route in application(Mock()).routes if isinstance(route, Route) and route.path.startswith("/api/")
    ]
    assert described == {(method, route.path) for route in routes for method in route.methods - {"HEAD"}}
    assert len(described) == len(routes), "one route hides another"


def test_every_get_answers_as_described_and_changes_nothing(quiet):
    _, description = ask(quiet, "GET", "/openapi.json")
    reads = {path: methods["get"] for path, methods in description["paths"].items() if "get" in methods}
    del reads[f"{API}/blobs/{{blob}}"], reads[f"{API}/jobs/{{id}}/results"]  # only Python calls have these
    for path in ("/metrics", "/jobs/{id}/output/frames"):  # not JSON
        del reads[API + path]
    del reads[f"{API}/tokens/{{token}}"]  # only a server on the network has tokens
    reads[f"{API}/resumable-calls?name=x"] = reads.pop(f"{API}/resumable-calls")  # the name is required
    before = on_disk(quiet)
    for path, operation in reads.items():
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        for selector in ("1", "last") if path.endswith("/submission") else ("1", "1.2", "last"):
            status, answer = ask(quiet, "GET", re.sub(r"{\w+}", selector, path.removeprefix(API)))
            assert status == 200, (path, answer)
            OAS31Validator(schema | {"components": description["components"]}).validate(answer)
    assert on_disk(quiet) == before


BAD = [
    ("GET", "/nowhere", None, 404, "openapi.json"),
    ("GET", "/jobs/", None, 404, "openapi.json"),
    ("GET", "/%1b%ff%0a", None, 404, "openapi.json"),
    ("GET", "/link", None, 404, "openapi.json"),
    ("GET", "/jobs/2/cancel", None, 405, "GET"),
    ("PUT", "/jobs", TRUE, 405, "PUT"),
    ("GET", "/jobs/99", None, 404, "no job 99"),
    ("GET", "/jobs/1.9", None, 404, "no task 9"),
    ("GET", "/jobs/1,2", None, 400, "exactly one"),
    ("GET", "/jobs/" + "9" * 30, None, 400, "names no job"),
    ("GET", "/jobs/%00%ff/why", None, 400, "names no job"),
    ("GET", "/jobs?limit=0", None, 400, "limit"),
    ("GET", "/jobs?after=" + "9" * 30, None, 400, "after"),
    ("GET", "/jobs?state=asleep", None, 400, "asleep"),
    ("GET", "/jobs?colour=red", None, 400, "colour"),
    ("GET", "/jobs/1/progress?wait=nan", None, 400, "wait"),
    ("GET", "/jobs/1/output?cursor=x", None, 400, "cursor"),
    ("GET", "/jobs/1/output?attempt=first", None, 400, "attempt"),
    ("GET", "/jobs/1/output?tail=-1", None, 400, "tail"),
    ("POST", "/jobs", b"", 400, "one thing to run"),
    ("POST", "/jobs", b"{", 400, "not JSON"),
    ("POST", "/jobs", b"\xff\xfe\x00", 400, "not JSON"),
    ("POST", "/jobs", b"[" * 500_000, 400, "not JSON"),
    ("POST", "/jobs", [], 400, "object"),
    ("POST", "/jobs", {"command": "true"}, 400, "command"),
    ("POST", "/jobs", TRUE | {"cpu": 1}, 400, "cpu"),
    ("POST", "/jobs", TRUE | {"cpus": float("nan")}, 400, "cpus"),
    ("POST", "/jobs", TRUE | {"cpus": 10**400}, 400, "cpus"),
    ("POST", "/jobs", TRUE | {"after": ["99"]}, 400, "no job 99"),
    ("POST", "/jobs", TRUE | {"after_each": "1", "array": "1-4"}, 400, "no task 4"),
    ("POST", "/jobs", {"commands": ["\ud800"]}, 400, "half a character"),
    ("POST", "/jobs", TRUE | {"array": f"0-{MAX_TASKS}"}, 413, f"{MAX_TASKS:,}"),
    ("POST", "/jobs", TRUE | {"each": ["x" * (MAX_ITEM_BYTES + 1)]}, 413, "64K"),
    ("POST", "/jobs?hold=true", TRUE, 400, "hold"),
    ("POST", "/jobs/2/cancel?waiting=true", None, 400, "waiting"),
    ("POST", "/jobs/2/release", {"dry_run": True}, 400, "dry_run"),
    ("POST", "/jobs/2,99/cancel", None, 404, "no job 99"),
    ("POST", "/jobs/2/signal", {"signal": "NOPE"}, 400, "not a signal"),
    ("POST", "/jobs/2/update", {}, 400, "nothing to change"),
    ("POST", "/jobs/2/update", {"priority": "high", "mem": "4"}, 400, "--mem"),
    ("POST", "/jobs/1/retry", {"time": "soon"}, 400, "--time"),
    ("POST", "/jobs/2/input", {"offset": 0}, 400, "takes no input"),
    ("POST", "/workers/nobody/drain", None, 404, "no worker"),
    ("DELETE", "/workers/nobody", None, 404, "no worker"),
    ("PATCH", "/settings", {"values": {"kill_grace": "1s", "lost_after": "0s"}}, 400, "lost_after"),
    ("POST", "/prune", {}, 400, "older_than"),
    ("POST", "/prune", {"older_than": "7"}, 400, "--older-than"),
    ("POST", "/server/backup", {"path": "copy.db"}, 400, "full path"),
    ("POST", "/server/backup", {"path": "/" + "x" * 300}, 400, "cannot create"),
]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"), BAD, ids=[f"{case[0]} {case[1][:40]} {case[4]}" for case in BAD]
)
def test_a_bad_request_is_refused_with_its_cause_and_changes_nothing(quiet, method, path, body, status, cause):
    before = on_disk(quiet)
    got, answer = ask(quiet, method, path, body)
    check_refusal(got, answer)
    assert got == status
    assert cause in answer["error"]
    assert on_disk(quiet) == before


@pytest.mark.parametrize("announced", [True, False])
def test_a_body_past_the_limit_is_refused_before_its_end(quiet, announced):
    psutil.Process(quiet.server_pid).rlimit(psutil.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    size = MAX_BODY_BYTES + 1
    framing = f"Content-Length: {size}\r\n\r\n" if announced else f"Transfer-Encoding: chunked\r\n\r\n{2 * size:x}\r\n"
    with connect(quiet.home.socket) as link, link.makefile("rb") as answer:
        link.settimeout(60)
        link.sendall(f"POST {API}/jobs HTTP/1.1\r\nHost: t\r\nConnection: close\r\n{framing}".encode())
        if not announced:
            link.sendall(bytes(size))
        head, _, body = answer.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 413")
    assert "128M" in json.loads(body)["error"]


ODD_TEXT = [
    "",
    " ",
    "\0",
    "\ud800",
    "\udc80",
    "\n",
    "{}",
    "{a}",
    "1",
    "1-3",
    "1\u2003",
    "²",
    "4G",
    "1h",
    "/",
    "x" * 300,
]
ODD_NUMBERS = [0, 1, -1, 0.5, 1e-9, 2**63, 10**400, 1e308, float("inf"), float("nan")]
ODD_VALUES = [
    *ODD_TEXT,
    *ODD_NUMBERS,
    *([text] for text in ODD_TEXT),
    *({text: value} for text in ODD_TEXT for value in ("a", 1)),
    *({"a": value} for value in [*ODD_TEXT, *ODD_NUMBERS]),
    *({"columns": [text], "rows": [["a"]]} for text in ODD_TEXT),
    *({"columns": ["a"], "rows": [[text] * width]} for text in ODD_TEXT for width in (0, 1, 2)),
]


@pytest.mark.slow
def test_no_value_of_any_field_causes_an_internal_error(rig):
    rig.start(worker=False)
    rig.submit(["true"], hold=True)

    def check(method, path, body):
        status, answer = ask(rig, method, path, body)
        if status != 200:
            check_refusal(status, answer)
        return status == 200 and answer

    for field in JobSpec.__struct_fields__:
        for value in ODD_VALUES:
            spec = {} if field in ("shell", "commands") else {"command": ["echo", "{}"]}
            if job := check("POST", "/jobs", spec | {"key": repr((field, value))[:200]} | {field: value}):
                assert check("GET", f"/jobs/{job['id']}?env=true", None)
                assert check("GET", f"/jobs/{job['id']}/why", None)
            if field in Update.__struct_fields__:
                check("POST", "/jobs/1/update", {field: value})
    for key in rig.client.config():
        for value in [*ODD_TEXT, *ODD_NUMBERS, ODD_TEXT]:
            check("PATCH", "/settings", {"values": {key: value}})
    for path, field in [("/prune", "older_than"), ("/jobs/1/signal", "signal"), ("/jobs/1/retry", "mem")]:
        for value in ODD_TEXT:
            check("POST", path, {field: value})


def test_one_attempt_can_be_asked_for_by_its_number(quiet):
    pages = [ask(quiet, "GET", f"/jobs/1/output?attempt={number}") for number in (1, 2)]
    assert [(status, len(page.get("pieces", ()))) for status, page in pages] == [(200, 3), (200, 0)]


def test_a_key_returns_the_first_job_and_refuses_another_spec(rig):
    rig.start(worker=False)
    first = rig.submit(["true"], key="k", mem="1G")
    assert rig.submit(["true"], key="k", mem="1024M").id == first.id
    with pytest.raises(ValueError, match="spec differs"):
        rig.submit(["false"], key="k", mem="1G")
    assert len(rig.client.jobs()) == 1


def test_only_the_owner_can_reach_the_socket_and_the_state(rig):
    assert rig.spawn("server", "start", "--no-worker", umask=0).wait(60) == 0
    rig.client.config(max_memory_percent=100)
    rig.add_worker("w", "--cpus", 1, "--gpus", "none", umask=0)
    assert rig.submit(["echo", "secret"]).wait(60) == "succeeded"
    rig.client.backup(rig.dir / "copy.db")
    private = [rig.home.path, rig.home.socket, rig.home.store, *Path(rig.home.store).rglob("*"), rig.dir / "copy.db"]
    assert [path for path in private if stat.S_IMODE(Path(path).stat().st_mode) & 0o077] == []
