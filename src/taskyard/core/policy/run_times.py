"""How long a task is likely to run, going by what has ended. The order and backfill rank by it."""

from taskyard.core.state.job import Job, TaskGroup

_RECENT_JOBS = 2  # people repeat themselves, so older jobs only blur the picture
_MOST_USERS = 4096
_UNKNOWN_SECONDS = 1.0  # hopeful, or a newcomer would not get to show how long their tasks take


class RunTimes:
    """The run times of each user's latest jobs."""

    def __init__(self, saved: dict[str, dict[int, float]]) -> None:
        self.recent = {user: dict(jobs) for user, jobs in saved.items()}  # by user and job, both with the latest last

    def learn(self, job: Job, seconds: float) -> None:
        """Record how long the job's tasks take. A job counts once, however many tasks it has."""
        jobs = self.recent[job.user] = self.recent.pop(job.user, {})
        jobs.pop(job.id, None)
        jobs[job.id] = seconds
        if len(jobs) > _RECENT_JOBS:
            del jobs[next(iter(jobs))]
        if len(self.recent) > _MOST_USERS:
            del self.recent[next(iter(self.recent))]

    def predict(self, group: TaskGroup) -> float:
        """Return how long a task of the group is likely to run, by its job's estimate or else its user's jobs."""
        return self.predict_from(group.job.user, group.job.estimate_seconds, group.task_config.time_limit_seconds)

    def predict_from(self, user: str, seconds: float | None, limit: float | None) -> float:
        """Predict the run time of a task of this user, given its job's estimate and its time limit."""
        if seconds is None:
            if not (jobs := self.recent.get(user)):
                return limit or _UNKNOWN_SECONDS
            seconds = sum(jobs.values()) / len(jobs)
        return limit if limit and limit < seconds else seconds
