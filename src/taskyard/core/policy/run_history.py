"""Remember how long each user's latest jobs ran, and under which time limits. Forecasts are made from that."""

from taskyard.core.state.job import Job
from taskyard.model.records import PastRun

_MOST_JOBS = 12  # of each user
_MOST_USERS = 1024


class RunHistory:
    """The run times and time limits of each user's latest finished jobs."""

    def __init__(self, saved: dict[str, tuple[PastRun, ...]]) -> None:
        self.by_user = dict(saved)  # the users, and each one's jobs, with the latest last

    def learn(self, job: Job) -> None:
        """Record a job that has finished. Python calls are left out, since they say little about commands."""
        if job.estimate_seconds is None or job.kind.runs_as != "command":
            return
        limit = job.config.task_configs[job.config.shown_config_index].time_limit_seconds
        earlier = self.by_user.pop(job.user, ())
        self.by_user[job.user] = (*earlier[1 - _MOST_JOBS :], (round(job.estimate_seconds, 3), limit))
        if len(self.by_user) > _MOST_USERS:
            del self.by_user[next(iter(self.by_user))]
