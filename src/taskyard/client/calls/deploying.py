"""Deploy the replicas of a context, and collect the results of detached calls."""

import time
from collections.abc import Iterator
from typing import Any

from taskyard.client.calls import contexts, leases, packing
from taskyard.client.calls.call_jobs import values_of
from taskyard.client.calls.session import session_of
from taskyard.client.requests.calls import CallRequests
from taskyard.client.submission.specs import CallOptions, JobId, job_spec, with_defaults
from taskyard.inheritance import setup
from taskyard.model import api
from taskyard.model.calls import Results
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import NotFound
from taskyard.model.states import State

_COMMIT_SECONDS = 5.0  # the list of contexts can be ahead of the disk, from which results are read


def deploy(
    client: CallRequests, context: object, replicas: int, detach: bool, timeout: float | None
) -> api.ContextView:
    """Deploy replicas of a context, and wait until they have loaded. See `Client.deploy`."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    session = session_of(client)
    like = job_spec(None, with_defaults({}, CallOptions) | {"python": contexts.python_spec(session=session.name)})
    spec, content = contexts.replica_spec([contexts.as_context(context)], like, setup.capture(session.name))
    job = contexts.open_context(client, spec, content, warn=True)
    seen = max((results.id for results in _results(client, job, 0)), default=0)
    view = client.pin(job, replicas, detach=detach)
    leases.hold(session, job, pins=not detach)
    while sum(each.deployed and each.state != "loading" for each in view.replicas) < replicas:
        if not view.deployed:  # a load that fails takes the pins away
            for loaded in _results(client, job, seen, _COMMIT_SECONDS):
                if loaded.state is State.FAILED:
                    list(values_of(loaded, job))  # raises the loader's exception
            raise NotFound(f"context {view.name} was undeployed while it was loading. See `taskyard show {job}`.")
        if time.monotonic() > deadline:
            raise TimeoutError(f"context {view.name} has not loaded in {timeout} seconds. See `taskyard why {job}`.")
        time.sleep(0.02)
        listed = next((each for each in client.contexts() if each.id == job), None)
        view = listed or client.pin(job, replicas, detach=detach)
    return view


def undeploy(client: CallRequests, context: object) -> None:
    """End the deployment of a context, given as a placeholder or by its id."""
    if not isinstance(context, int):
        context = _deployed(client, contexts.as_context(context))
    client.pin(context, 0)


def _deployed(client: CallRequests, context: packing.ContextRef) -> int:
    """Return the job id of this user's deployment of the context, or raise `NotFound`."""
    wanted = _key(contexts.replica_spec([context])[0])
    user = client.identity().user  # which starts the local server
    for view in client.contexts():
        if view.deployed and view.user == user and _key(client.show(view.id, tasks=0).spec) == wanted:
            return view.id
    raise NotFound(
        f"context {context.call} is not deployed with this code, directory and environment. "
        "`taskyard contexts` lists the ids, which undeploy also takes."
    )


def _key(spec: JobSpec | None) -> str | None:
    """Return the key that identifies a context's job, or None for any other job."""
    return spec.python.replicas.key if spec and spec.python and spec.python.replicas else None


def _results(client: CallRequests, job: int, after: int, wait: float = 0) -> Iterator[Results]:
    """Yield a job's results whose ids are above `after`, waiting up to `wait` seconds for each page."""
    while page := client.results(job, api.ResultsQuery(after=after, wait=wait)).results:
        after = page[-1].id
        yield from page


def results(client: CallRequests, id: JobId, timeout: float | None) -> list[Any]:
    """Wait for a job of calls, or for one of its calls, and return the values in order.

    A call that ran again gives its latest result.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    latest: dict[int, tuple[Results, int]] = {}
    job, query = id.id, api.ResultsQuery()
    while True:
        query.wait = min(max(deadline - time.monotonic(), 0), 1)
        finished = client.wait(id, timeout=0).finished
        page = client.results(job, query if not finished else api.ResultsQuery(after=query.after))
        for each in page.results:
            query.after = each.id
            latest.update((each.start + at, (each, at)) for at in range(each.count))
        if finished and not page.results:
            wanted = (position for position in sorted(latest) if id.index in (None, position))
            return [_value(client, job, *latest[position]) for position in wanted]
        if not page.results and time.monotonic() >= deadline:
            raise TimeoutError(f"job {id} has not finished after {timeout} seconds")


def _value(client: CallRequests, job: int, results: Results, at: int) -> Any:
    """Return the value of the `at`-th call in `results`, or raise its exception."""
    packing.fetch_large(results, client.endpoint)
    values = results.values[at : at + 1] if len(results.values) > 1 else results.values
    return next(values_of(Results(results.id, results.start + at, 1, results.state, results.detail, values), job))
