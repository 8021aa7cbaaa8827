"""The waiting line, as `GET /waiting` reports it."""

import msgspec

from taskyard.model.api import Count, JobSummary, Request
from taskyard.model.reasons import Reason
from taskyard.model.reporting.reports import Rows


class WaitingQuery(Request):
    """Which page of the waiting line to list."""

    user: str | None = None
    skip: Count = 0
    limit: Rows = 50


class WaitingJob(JobSummary, kw_only=True):
    """A job with waiting tasks, whether or not others of its tasks run."""

    waiting: int  # how many tasks wait, without those that are held
    waited: float  # seconds since the submission
    needs: str  # what a task asks for, in words
    reasons: list[Reason]  # as `why` gives them


class WaitingPage(msgspec.Struct):
    """One page of the jobs that have waiting tasks, with the longest wait first."""

    jobs: list[WaitingJob]
    total: int  # the number of jobs on all pages
