"""Queries about why jobs wait."""

from collections.abc import Iterable

from msgspec.structs import asdict

from taskyard.core.explain import explainer
from taskyard.core.explain.explainer import Explainer, Explanation
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model import api
from taskyard.model.addressing.spans import Span
from taskyard.model.reasons import Reason
from taskyard.model.reporting.waiting import WaitingJob
from taskyard.model.states import UNSTARTED, State


class ReasonViews:
    """Answers why jobs wait, and whether they can ever start."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def why(self, summary: api.JobSummary, span: Span | None, wall_now: float) -> api.Why:
        """Give every reason that a job waits, or that its tasks in `span` do. Of the forecast it has only --begin."""
        job = self._cluster.jobs.get(summary.id)
        found = Explainer(self._cluster).explain(job, [span or _unstarted(job)]) if job else Explanation()
        begin_at = job.config.begin_at if job and job.config.awaits_begin and found.waiting else None
        return api.Why(
            id=summary.id,
            state=job.tasks.at(span[0]).state if job and span else summary.state,
            waiting=found.waiting,
            waited=max(wall_now - summary.submitted_at, 0),
            needs=found.request.describe() if found.request else "",
            reasons=found.reasons,
            expected_start=begin_at,
            can_fit=found.can_fit,
        )

    def of_jobs(self, job_ids: Iterable[int], *, codes_only: bool = False) -> dict[int, list[Reason]]:
        """Give the reasons that each of these jobs waits. Asking for many costs little more than asking for one."""
        jobs = list(filter(None, map(self._cluster.jobs.get, job_ids)))
        if not jobs:
            return {}
        shared = Explainer(self._cluster, codes_only=codes_only)
        return {job.id: shared.explain(job, [_unstarted(job)]).reasons for job in jobs}

    def add_to(self, summaries: list[api.JobSummary]) -> None:
        """Fill in the main reason of each of these jobs that has waiting or held tasks."""
        waiting = (each.id for each in summaries if not UNSTARTED.isdisjoint(each.counts))
        by_job = self.of_jobs(waiting, codes_only=True)
        for summary in summaries:
            if reasons := by_job.get(summary.id):
                summary.reason = reasons[0].code

    def waiting_jobs(self, summaries: list[api.JobSummary], wall_now: float) -> list[WaitingJob]:
        """Describe those of these jobs that still have waiting tasks, each with all its reasons."""
        shared, listed = Explainer(self._cluster), []
        for summary in summaries:
            if (job := self._cluster.jobs.get(summary.id)) and State.WAITING in job.counts:
                found = shared.explain(job, [_unstarted(job)])
                summary.reason = found.reasons[0].code if found.reasons else None
                needs = found.request.describe() if found.request else ""
                waited = max(wall_now - summary.submitted_at, 0)
                waiting = job.counts[State.WAITING]
                listed.append(
                    WaitingJob(**asdict(summary), waiting=waiting, waited=waited, needs=needs, reasons=found.reasons)
                )
        return listed

    def misfit(self, job_id: int) -> str | None:
        """Return a warning if there are workers or pools, and the job could never start on them."""
        return explainer.misfit(self._cluster, self._cluster.jobs[job_id])

    def reservation(self) -> tuple[int, list[str]] | None:
        """Return the job that has the reservation and the workers that are reserved for it, if there is one."""
        claim = self._cluster.reservations.claim
        return (claim.group.job.id, [worker.name for worker in claim.workers]) if claim else None


def _unstarted(job: Job) -> Span:
    """Return a span with all tasks that wait or are held, leaving out the many that may have ended before them."""
    return job.tasks.start_of_last(sum(job.counts.get(state, 0) for state in UNSTARTED), UNSTARTED), job.tasks.size
