"""Queries about the jobs and contexts that are in the scheduler's memory."""

from math import inf

import msgspec

from taskyard.core.kinds import abandonment, call_inputs, replicas
from taskyard.core.lifecycle import control, intake, pending
from taskyard.core.policy.scoring import policy_for
from taskyard.core.state.cluster import ClusterState
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.addressing.spans import Span, positions
from taskyard.model.call_graph import Task
from taskyard.model.calls import Append
from taskyard.model.job_config import Calls
from taskyard.model.messages.wire import Key
from taskyard.model.records import WorkerOwnership
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.states import Rerun, State
from taskyard.model.task_status import TaskStatus
from taskyard.model.units import amount


class JobInfo(msgspec.Struct, frozen=True, gc=False):
    """The main facts about a job, as they were when it was asked for."""

    id: int
    user: str
    queue: str
    size: int  # how many tasks it has
    request: ResourceRequest  # what each task asked for at the submission
    is_finished: bool
    is_accepting: bool  # more tasks may come, as they do to an executor's job or a context
    is_calls: bool  # its tasks are Python calls
    is_detached: bool  # those calls and their results outlast their client
    reruns_if_dead: bool  # a task may run again after its worker has died
    is_context: bool
    is_service: bool
    by_admin: bool  # so its tasks may run as root
    token: str  # the digest of the token that submitted it
    revivals: int  # how often it was made to run again after it had finished
    sent_input: bool  # some piped input has arrived for it
    input_is_spent: bool  # an attempt may have read input that another could not be given


class JobViews:
    """Answers questions about jobs. A job leaves memory soon after it finishes, and only the store knows it then."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def __contains__(self, job_id: int) -> bool:
        """Whether the job is in memory."""
        return job_id in self._cluster.jobs

    def is_unfinished(self, job_id: int) -> bool:
        """Whether the job is in memory, and has not finished."""
        return job_id in self._cluster.jobs and not self._cluster.jobs[job_id].finished

    def info(self, job_id: int) -> JobInfo | None:
        """Return the main facts about a job, or None if it is not in memory."""
        return self[job_id] if job_id in self._cluster.jobs else None

    def __getitem__(self, job_id: int) -> JobInfo:
        """Return the main facts about a job that is known to be in memory."""
        job = self._cluster.jobs[job_id]
        config = job.config
        return JobInfo(
            id=job.id,
            user=config.user,
            queue=config.queue,
            size=job.tasks.size,
            request=config.task_configs[0].request,
            is_finished=job.finished,
            is_accepting=config.accepting,
            is_calls=config.calls is not None,
            is_detached=config.calls is not None and config.calls.detach,
            reruns_if_dead=config.rerun is not Rerun.NEVER,
            is_context=job_id in self._cluster.replicas.contexts,
            is_service=job.kind.is_service,
            by_admin=config.by_admin,
            token=config.token,
            revivals=config.revivals,
            sent_input=config.sent_input,
            input_is_spent=config.input_is_spent,
        )

    @property
    def last_id(self) -> int:
        """The id of the latest job."""
        return self._cluster.last_job

    def is_waiting(self, job_id: int, span: Span | None) -> bool:
        """Whether any task of a job waits or, with a span, whether its first task does."""
        if (job := self._cluster.jobs.get(job_id)) is None:
            return False
        return job.tasks.at(span[0]).state is State.WAITING if span else State.WAITING in job.counts

    def adjustable(self, job_id: int) -> tuple[TaskConfig, float] | None:
        """Return what a job of commands asks for, and how long its tasks are known to take, if none of them runs."""
        job = self._cluster.jobs.get(job_id)
        if job is None or job.slots or job.kind.runs_as != "command" or job.kind.is_service:
            return None
        return job.config.task_configs[job.config.shown_config_index], job.estimate_seconds or 0.0

    def accepting(self) -> list[JobInfo]:
        """List the jobs that may still get more tasks: those of executors, and contexts."""
        return [self[job.id] for job in self._cluster.jobs.values() if job.config.accepting and not job.kind.is_service]

    def with_token(self, token: str) -> list[int]:
        """List the unfinished jobs that were submitted with this token."""
        return sorted(job.id for job in self._cluster.jobs.values() if job.config.token == token and not job.finished)

    def needs_its_program(self, job_id: int) -> bool:
        """Whether a job has Python calls that are given up if their program, which is no task, loses the server."""
        calls = self._cluster.jobs[job_id].config.calls
        return calls is not None and not (calls.detach or calls.parent)

    def next_begin_at(self) -> float:
        """Return the Unix time at which the driver must next send `WallClock`, or infinity if no job waits for one."""
        return self._cluster.begin_times[0][0] if self._cluster.begin_times else inf

    def counts(self, job_id: int) -> dict[State, int]:
        """Count a job's tasks by state."""
        return dict(self._cluster.jobs[job_id].counts)

    def status(self, job_id: int, position: int) -> TaskStatus:
        """Return the status of one task."""
        return self._cluster.jobs[job_id].tasks.at(position)

    def running(self, job_id: int, span: Span | None = None) -> dict[int, Key]:
        """Return the running attempts of a job, or of the tasks in this span, by their tasks' indexes."""
        if (job := self._cluster.jobs.get(job_id)) is None:
            return {}
        start, stop = span or (0, job.tasks.size)
        held = (each for each in self._cluster.ledger.allocations_of(job).values() if not each.written_off)
        return {job.indexes.index(key[1]): key for each in held for key in each.running if start <= key[1] < stop}

    def indexes(self, job_id: int, spans: list[Span]) -> list[int]:
        """Return the indexes by which users know the tasks at these positions."""
        return list(map(self._cluster.jobs[job_id].indexes.index, positions(spans)))

    def placement_policy(self, job_id: int) -> str:
        """Return the name of the policy that chooses among the workers for a job's tasks."""
        job = self._cluster.jobs[job_id]
        return policy_for(job.group(job.config.shown_config_index).request, self._cluster.settings)

    def workers(self, job_id: int) -> dict[str, WorkerOwnership]:
        """Return the workers that have or may have attempts of a job, each with its owner."""
        job = self._cluster.jobs.get(job_id)
        allocations = self._cluster.ledger.allocations_of(job).values() if job else ()
        return {each.worker.name: each.worker.record.ownership for each in allocations}

    def hosts(self, job_id: int) -> list[str]:
        """List the hosts on which a job has running tasks."""
        job = self._cluster.jobs.get(job_id)
        allocations = self._cluster.ledger.allocations_of(job).values() if job else ()
        return sorted({each.worker.offer.host for each in allocations if each.running and not each.written_off})

    def is_starting(self, job_id: int) -> bool:
        """Whether a connected worker was given a task of the job, and has yet to say that it has started."""
        job = self._cluster.jobs.get(job_id)
        return job is not None and any(
            each.worker.connected and len(each.running) < each.attempts <= each.slots
            for each in self._cluster.ledger.allocations_of(job).values()
        )

    def pending_requests(self, selection: control.Selection) -> list[api.Pending]:
        """List what workers have been asked to do to the selected tasks, and have not done yet."""
        chosen = control.open_jobs(self._cluster, selection)
        return [each for job, spans in chosen for each in pending.of_job(self._cluster, job, spans)]

    def is_answer_due(self, selection: control.Selection, *, stops_too: bool) -> bool:
        """Whether a connected worker has yet to give back a selected task or, with `stops_too`, to stop one."""
        chosen = control.open_jobs(self._cluster, selection)
        return any(pending.is_answer_due(self._cluster, job, spans, stops_too=stops_too) for job, spans in chosen)

    def accepts(self, append: Append) -> bool:
        """Whether these calls can be added: their job is still open, and no earlier calls are missing."""
        return intake.job_for(self._cluster, append) is not None

    def may_yet_end(self, task: Task) -> bool:
        """Whether a call is unfinished, or may still be sent by its client."""
        return call_inputs.may_yet_end(self._cluster, task)

    def has_links(self, job_id: int) -> bool:
        """Whether some unfinished call of the job takes the results of other calls."""
        return job_id in self._cluster.graph.linked

    def call_rules(self, job_id: int) -> Calls:
        """Return the part of the configuration that only a job of calls has."""
        rules = self._cluster.jobs[job_id].config.calls
        assert rules is not None
        return msgspec.structs.replace(rules)

    def droppable(self, user: str, name: str) -> list[int]:
        """List a user's unfinished jobs that resume under this name and may be dropped, newest first."""
        jobs = (job for job in self._cluster.jobs.values() if job.user == user and not job.finished)
        rules = ((job.id, job.config.calls) for job in jobs)
        return sorted((job for job, calls in rules if calls and calls.droppable and calls.resume == name), reverse=True)

    def has_calls_to_come(self, job_id: int) -> bool:
        """Whether this is an open context that is needed by a job which may still start calls."""
        context = self._cluster.replicas.contexts.get(job_id)
        return context is not None and abandonment.has_calls_to_come(context)

    def context_views(self, caller: Caller) -> list[api.ContextView]:
        """Describe every open context for the API."""
        return [self.context_view(job_id, caller) for job_id in self._cluster.replicas.contexts]

    def context_view(self, job_id: int, caller: Caller) -> api.ContextView:
        """Describe an open context and its replicas for the API. Only its owner and admins see its arguments."""
        context = self._cluster.jobs[job_id]
        rules, request = replicas.rules(context), context.config.task_configs[0].request
        return api.ContextView(
            id=context.id,
            name=rules.call if rules.call and caller.owns(context.user) else rules.name,
            user=context.user,
            mem=request.mem_bytes or None,
            gpus=amount(request.gpus),
            max_replicas=rules.max_replicas,
            deployed=rules.pinned,
            replicas=[
                api.ReplicaView(
                    worker=each.allocation.worker.name,
                    state="loading" if not each.is_loaded else "idle" if each.is_idle else "busy",
                    gpus=list(each.allocation.gpu_ids),
                    deployed=each.is_pinned,
                )
                for each in replicas.live(self._cluster, context)
            ],
        )
