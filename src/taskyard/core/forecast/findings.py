"""Record what happens to each job during a run into the future."""

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.forecasts import Basis, Future, Goal, Outlook


class Findings:
    """The starts and ends of one run. Once a task of which nothing is known has had to end, only the order counts."""

    def __init__(self, cluster: ClusterState, wall_began: float) -> None:
        self._cluster, self._wall_began = cluster, wall_began
        self._future = Future(has_pools=bool(cluster.settings.pools))
        self._cause = Basis.FREE, 0  # what happened last, and to which job
        self._fixed = 0.0  # how early that could have happened, if tasks took no time
        self._reached = 0.0  # the latest time that has a basis
        self._ended: set[int] = set()

    def note_cause(self, basis: Basis, job: int, at: float) -> None:
        """Record an event that may let tasks start."""
        self._cause = basis, job
        if basis in (Basis.BEGIN, Basis.BOOKING):
            self._fixed = at
        else:
            self._fixed = self._future.outlooks[job].fixed if job in self._future.outlooks else 0.0
        if basis is Basis.UNKNOWN:
            self._future.unknown = self._future.unknown or job
        self._reached = self._reached if self._future.unknown else at

    def note_starting(self, job: Job) -> None:
        """Record a waiting task that has its slot from the beginning, and so is not in the line."""
        self._future.outlooks[job.id] = Outlook(start=0.0)

    def note_start(self, job: Job, position: int, at: float) -> None:
        """Record the start of a task that was waiting."""
        future = self._future
        outlook = future.outlooks.setdefault(job.id, Outlook())
        if not outlook.position:
            self._add_to_line(job.id, job.user, future.line)
            outlook.position, outlook.start = len(future.line), None if future.unknown else at
            outlook.basis, outlook.after = (Basis.UNKNOWN, future.unknown) if future.unknown else self._cause
            outlook.fixed = min(max(self._fixed, job.config.begin_at - self._wall_began), at)
        if job.tasks.size > 1 and not future.unknown:
            outlook.later.append((position, at))

    def note_end(self, job: int, at: float) -> None:
        """Record that a job has finished."""
        if job not in self._ended:
            self._ended.add(job)
            self._future.outlooks.setdefault(job, Outlook()).end = None if self._future.unknown else at

    def has_met(self, goal: Goal) -> bool:
        """Return whether all that the goal asks about has happened."""
        if goal.job is None or goal.job not in self._future.outlooks:
            return False
        return goal.job in self._ended or not goal.with_end or bool(self._future.unknown)

    def future(self, *, is_cut_short: bool, with_rest: bool = False) -> Future:
        """Return the result. `with_rest` adds the jobs that a run cut short has not reached, by their ids."""
        future = self._future
        if is_cut_short:
            future.reached = self._reached
        if with_rest:
            users = self._cluster.waiting_jobs
            for job in sorted(users.keys() - future.line):
                self._add_to_line(job, users[job], future.unreached)
        return future

    def _add_to_line(self, job: int, user: str, part: list[int]) -> None:
        """Give a job the next place in the line, in one of the line's two parts."""
        future = self._future
        future.places.setdefault(user, []).append(len(future.line) + len(future.unreached))
        part.append(job)
