"""One Ray job for each worker, through the Jobs API. Neither side needs the other's package installed."""

import logging
import os
import re
import time
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from taskyard.model.configuration.pool_settings import Pool
from taskyard.model.units import amount
from taskyard.pools import onsite
from taskyard.pools.provider import EngineRefusal, Launch, ListedWorker, Site, one_line
from taskyard.pools.wheel import own_wheel

T = TypeVar("T")

_PATIENCE_SECONDS = 20
_FINAL = {"SUCCEEDED", "FAILED", "STOPPED"}
_SEEN_TO_END = {None, "JOB_ENTRYPOINT_COMMAND_ERROR"}  # the error types of a job whose supervisor saw it end
# Ray's monitor looks at a job once a second. If the job is deleted before it has seen the end, it lists it anew.
_SETTLING_SECONDS = 3.0
# Ray's own 3 s are less than a task's grace, and its KILL misses whatever was forked since its TERM.
_STOP_WAIT = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}
_PREAMBLE = re.compile(r", last available logs.*?Running entrypoint for job [^\n]*", re.DOTALL)  # of a failed job's log
_TRACEBACK = re.compile(r"\. Full traceback:.*", re.DOTALL)  # it follows the cause, and would crowd that out
_wheel = cache(own_wheel)  # so that an upgrade on disk does not change what a running server ships

logging.getLogger("httpx").setLevel(logging.WARNING)  # or each poll would be in the server's log


class _Job(msgspec.Struct):
    """The fields that we read of a job in Ray's listing."""

    status: str
    submission_id: str | None = None
    message: str | None = None
    error_type: str | None = None
    driver_node_id: str | None = None  # set once it has started


class _Node(msgspec.Struct):
    """The field that we read of a node in Ray's state API."""

    state: str


class _Result(msgspec.Struct, Generic[T]):
    """One level of the wrapping around an answer of Ray's state API."""

    result: T


class _Nodes(msgspec.Struct):
    """The answer of Ray's state API."""

    data: _Result[_Result[list[_Node]]]


class _RuntimeEnv(msgspec.Struct):
    """The parts of the user's `runtime_env` that the provider adds to."""

    py_modules: list[str] = []
    env_vars: dict[str, str] = {}


class Ray:
    """The provider that runs each worker as a Ray job."""

    def __init__(self, site: Site, pool: Pool) -> None:
        self._prefix, self._address, self._runtime_env = site.prefix, pool.address or "", pool.runtime_env or {}
        self._final_since: dict[str, float] = {}  # when each worker's job was first seen in a final state

    def start(self, launch: Launch) -> None:
        """Upload Taskyard and submit the worker's job. It is no error if the job exists already."""
        try:
            theirs = msgspec.convert(self._runtime_env, _RuntimeEnv)
        except msgspec.ValidationError as error:
            raise EngineRefusal(f"the pool's runtime_env is not valid: {error}") from None
        ours = {"py_modules": [self._upload(), *theirs.py_modules], "env_vars": _STOP_WAIT | theirs.env_vars}
        job = {
            "submission_id": self._prefix + launch.name,
            "entrypoint": onsite.command("python3", "ray", launch.gpus, launch.worker_arguments()),
            "entrypoint_num_cpus": amount(launch.cpus),
            "entrypoint_num_gpus": launch.gpus,
            "entrypoint_memory": launch.mem_bytes,
            "runtime_env": self._runtime_env | ours,
            # Not in `env_vars`, which Ray puts on the command line of a process that it starts.
            "metadata": {onsite.JOIN_KEY: launch.join},
        }
        answer = self._ask("POST", "jobs/", json=job)
        if f"{job['submission_id']} already exists" not in answer.text:
            _checked(answer)

    def workers(self) -> list[ListedWorker]:
        """List the jobs whose submission id has this pool's prefix."""
        listed = ((job.submission_id or "", job) for job in _read(self._ask("GET", "jobs/"), list[_Job]))
        jobs = {name.removeprefix(self._prefix): job for name, job in listed if name.startswith(self._prefix)}
        now = time.monotonic()
        self._final_since = {name: self._final_since.get(name, now) for name in jobs if jobs[name].status in _FINAL}
        return [
            ListedWorker(
                name,
                self._state(name, job),
                one_line(_TRACEBACK.sub("", _PREAMBLE.sub(":", job.message or job.status))),
            )
            for name, job in jobs.items()
        ]

    def _state(self, name: str, job: _Job) -> Literal["pending", "running", "ended", "lost"]:
        """Translate a Ray job's status into a worker's state."""
        if not self._has_ended(name):
            return "pending" if job.status == "PENDING" else "running"
        if job.error_type in _SEEN_TO_END or not job.driver_node_id:
            return "ended"
        # Its supervisor died. Ray then kills the job, but only on a node that it can still reach.
        return "ended" if self._is_alive(job.driver_node_id) else "lost"

    def _is_alive(self, node: str) -> bool:
        """Ask Ray whether this node is alive."""
        query = {"filter_keys": "node_id", "filter_predicates": "=", "filter_values": node}
        nodes = _read(self._ask("GET", "v0/nodes", params=query), _Nodes).data.result.result
        return any(each.state == "ALIVE" for each in nodes)

    def stop(self, name: str) -> None:
        """Stop the worker's job, or delete it once it has ended."""
        path = f"jobs/{quote(self._prefix + name, safe='')}"
        answer = self._ask("DELETE", path) if self._has_ended(name) else self._ask("POST", f"{path}/stop")
        if answer.status_code != httpx.codes.NOT_FOUND:
            _checked(answer)

    def _has_ended(self, name: str) -> bool:
        """Return whether a worker's job has been in a final state for long enough to be deleted safely."""
        return name in self._final_since and time.monotonic() - self._final_since[name] > _SETTLING_SECONDS

    def _upload(self) -> str:
        """Upload Taskyard's wheel unless Ray has it, and return its URI.

        Asking for a package also keeps Ray from dropping it in the next ten minutes.
        """
        try:
            name, content = _wheel()
        except (OSError, ImportError) as error:
            raise EngineRefusal(f"cannot pack the server's copy of Taskyard: {error}") from None
        answer = self._ask("GET", f"packages/gcs/{name}")
        if answer.status_code == httpx.codes.NOT_FOUND:
            answer = self._ask("PUT", f"packages/gcs/{name}", content=content)
        _checked(answer)
        return f"gcs://{name}"

    def _ask(self, method: str, path: str, **body: Any) -> httpx.Response:
        """Make a request to Ray's dashboard API. Raises EngineRefusal if it cannot be reached."""
        url = f"{self._address.rstrip('/')}/api/{path}"
        try:
            return httpx.request(method, url, auth=_Token(), timeout=_PATIENCE_SECONDS, **body)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            raise EngineRefusal(f"cannot reach Ray at {self._address}: {error}") from None


class _Token(httpx.Auth):
    """Sends Ray's token only after a 401, since a cluster that has no token refuses a request that has one."""

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        """Send the request, and repeat it with the token if Ray demands one."""
        if (answer := (yield request)).status_code != httpx.codes.UNAUTHORIZED:
            return
        path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
        try:
            words = (os.environ.get("RAY_AUTH_TOKEN") or path.read_text("utf-8-sig", "replace")).split()
        except OSError:
            words = []
        if len(words) != 1 or not (words[0].isascii() and words[0].isprintable()):  # an error would quote the header
            raise EngineRefusal(
                f"Ray wants a token ({answer.status_code}). Put the cluster's, and nothing else, in {path}."
            )
        request.headers["Authorization"] = f"Bearer {words[0]}"
        yield request


def _checked(answer: httpx.Response) -> bytes:
    """Return the body of a successful response, or raise EngineRefusal with Ray's reason."""
    if not answer.is_success:  # the body is often a traceback, whose last line is the cause
        raise EngineRefusal(f"Ray answered {answer.status_code}: {answer.text.strip().rpartition(chr(10))[2]}")
    return answer.content


def _read(answer: httpx.Response, kind: Any) -> Any:
    """Decode a successful response as JSON of the type `kind`, or raise EngineRefusal."""
    try:
        return msgspec.json.decode(_checked(answer), type=kind)
    except msgspec.DecodeError:
        raise EngineRefusal(f"{answer.url} is not Ray's Jobs API. Give the dashboard's address.") from None
