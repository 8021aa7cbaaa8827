"""The requests about Python calls: their contexts, their results, and the calls that can be resumed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from taskyard.client.requests.base import job_path
from taskyard.client.requests.cluster import ClusterRequests
from taskyard.client.requests.control import ControlRequests
from taskyard.client.requests.jobs import JobRequests
from taskyard.client.submission.specs import to_struct
from taskyard.model import api

if TYPE_CHECKING:
    from taskyard.model.call_graph import ResumeKeys, ResumeQuery


class CallRequests(JobRequests, ControlRequests, ClusterRequests):
    """The part of `Client` that executors and contexts use, with the other requests that they need."""

    def contexts(self) -> list[api.ContextView]:
        """List the contexts of Python calls, and their replicas."""
        return self._call("GET", "/contexts", list[api.ContextView], waiting=True)

    def pin(self, context_id: int, replicas: int, *, detach: bool = False) -> api.ContextView:
        """Set how many replicas of the context with this id stay deployed, without waiting for them to load.

        Zero undeploys the context. Most programs use `deploy` and `undeploy` instead.
        """
        request = to_struct({"replicas": replicas, "detach": detach}, api.Deploy)
        return self._call("POST", f"/contexts/{int(context_id)}/deploy", api.ContextView, request)

    def results(self, id: int, query: api.ResultsQuery) -> api.ResultsPage:
        """Return one page of a job's pickled results. `Job.results` fetches and unpickles them all."""
        return self._call("GET", job_path(id, "/results"), api.ResultsPage, query, waiting=True)

    def resumable_calls(self, query: ResumeQuery) -> list[ResumeKeys]:
        """Return one page of the keys by which `Executor(resume=NAME)` recognises the calls of earlier runs."""
        from taskyard.model.call_graph import ResumeKeys

        return self._call("GET", "/resumable-calls", list[ResumeKeys], query)

    def drop_resumable_calls(self, name: str) -> None:
        """Cancel the waiting calls that ended programs have left under this name, unless a program has joined them."""
        from taskyard.model.call_graph import ResumeName

        self._call("POST", "/resumable-calls/drop", type(None), to_struct({"name": name}, ResumeName), waiting=True)
