"""The one place that knows which kinds of job exist. Everything else asks `job.kind`."""

from taskyard.core.kinds import call_inputs, contexts, deadlocks, rollout
from taskyard.core.kinds.array import ArrayKind
from taskyard.core.kinds.calls import CallKind
from taskyard.core.kinds.context_calls import ContextCallKind
from taskyard.core.kinds.gangs import GangKind
from taskyard.core.kinds.services import ServiceKind
from taskyard.core.kinds.total_cpus import TotalCpusKind
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job, TaskGroup
from taskyard.model.job_config import JobConfig
from taskyard.model.reasons import Reason
from taskyard.model.records import JobRecord


def kind_for(config: JobConfig) -> type[ArrayKind]:
    """Return the kind of a job with this configuration."""
    if config.replicas:
        return contexts.ContextKind
    if config.service:
        return ServiceKind
    if config.calls:
        return CallKind if config.calls.context is None else ContextCallKind
    if config.task_configs[0].request.nodes:
        return GangKind
    return TotalCpusKind if config.total_cpus else ArrayKind


def new_job(cluster: ClusterState, record: JobRecord, *, saved: bool) -> Job:
    """Make a job with its kind. Call `job.kind.on_open` once the job is in `cluster.jobs`."""
    job = Job(record, saved=saved)
    job.kind = kind_for(record.config)(cluster, job)
    return job


def before_cycle(cluster: ClusterState) -> None:
    """Do the work that kinds have in each step, before any task is placed."""
    if cluster.calls.deadlock_check_due:
        deadlocks.check(cluster)
    if cluster.replicas.contexts:
        contexts.settle(cluster)
    if cluster.services.by_name:
        rollout.settle(cluster)
    if cluster.graph.sources:  # a job that is failed by a bug has outcomes, and yet never enters memory
        call_inputs.settle(cluster)


def after_cycle(cluster: ClusterState) -> None:
    """Do the work that kinds have in each step, once tasks have been placed."""
    if cluster.loans.borrowers:
        deadlocks.watch(cluster)


def deadlocked_groups(cluster: ClusterState) -> dict[TaskGroup, Reason]:
    """Return the task groups that cannot start before the task that submitted them ends, each with its reason."""
    return deadlocks.reasons(cluster)
