"""Take a submission in."""

import hashlib
from dataclasses import dataclass

import msgspec

from taskyard.core.explain import explainer
from taskyard.core.lifecycle import dependencies, intake
from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job
from taskyard.model.access import Caller
from taskyard.model.api import Submitted
from taskyard.model.command import spec as specs
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput, NotFound
from taskyard.model.records import Dependency, JobConfig
from taskyard.model.spans import positions
from taskyard.model.states import State
from taskyard.model.task_status import DependencyState
from taskyard.model.text import encode_json, quoted
from taskyard.server.api import inheritance
from taskyard.server.commit.loop import CommitLoop
from taskyard.store import commands, loading
from taskyard.store.database import Connection, fact
from taskyard.store.saving import NewJob
from taskyard.store.views import queries, selection


@dataclass(slots=True)
class Prepared:
    """A submission with all the work done that needs nothing of the core."""

    spec: JobSpec
    config: JobConfig
    new_job: NewJob


def prepare(spec: JobSpec, user: str, request: str | None) -> Prepared:
    specs.check(spec)
    command = commands.encode(spec)  # checks the items, from which the name may come
    config = specs.job_config_of(spec, user)
    new_job = NewJob(
        id=0,
        user=user,
        name=specs.name_of(spec),
        queue=config.queue,
        command=command,
        key=spec.key,
        fingerprint=_fingerprint(spec, config) if spec.key else None,
        request=request,
    )
    return Prepared(spec, config, new_job)


def _fingerprint(spec: JobSpec, config: JobConfig) -> bytes:
    """Leaves out what merely differs from one shell to the next."""
    asked = dict.fromkeys(specs.Ask.__struct_fields__)  # these count as the terms that they stand for
    env = dict(sorted(spec.env.items()))
    essence = msgspec.structs.replace(spec, base_env={}, env=env, stdin=False, process=None, **asked)
    return hashlib.sha256(encode_json([essence, config.task_configs, config.queue])).digest()


def submit(loop: CommitLoop, prepared: Prepared, submitter: int | None = None) -> Submitted:
    """Take the job in, in the loop's turn. `submitter` is the job whose task made the request, if any."""
    with loop.store.reading() as db:
        if earlier := _earlier(loop, db, prepared.new_job):
            return earlier
        depends_on, closed = _needs(loop, db, prepared.spec, prepared.config.user)
        job = intake.submit(
            loop.cluster, prepared.spec, prepared.config, depends_on=depends_on, closed=closed, submitter=submitter
        )
        if job.config is not prepared.config:  # an equal context is already open
            return Submitted(job.id)
        prepared.new_job.id, prepared.new_job.queue = job.id, job.config.queue
        if prepared.spec.python and prepared.spec.python.replicas:
            loop.batch.values.lasting.append((job.id, prepared.spec.python.replicas.load))
        loop.batch.new_jobs.append(prepared.new_job)
        return Submitted(
            job.id, _notices(loop, db, job) + inheritance.notices(loop.cluster, job, prepared.spec.process)
        )


def may_run_as_root(cluster: ClusterState, caller: Caller) -> bool:
    """A task passes that on, except from a shared worker, where other users' tasks can read its credential."""
    if (parent := cluster.jobs.get(caller.job or 0)) is None:
        return caller.is_admin
    workers = (allocation.worker.record.ownership for allocation in parent.allocations.values())
    return parent.config.by_admin and all(each.switches or not each.serves_all for each in workers)


def _earlier(loop: CommitLoop, db: Connection, new: NewJob) -> Submitted | None:
    for column, value in (("request", new.request), ("key", new.key)):
        if value is None:
            continue
        unsaved = (
            (job.id, job.fingerprint)
            for job in loop.batch.new_jobs
            if getattr(job, column) == value and job.user == new.user
        )
        found = next(unsaved, None) or queries.earlier_submission(db, new.user, column, value)
        if found and column == "request":
            return Submitted(found[0])
        if found and found[1] != new.fingerprint:
            raise BadInput(f"--key {quoted(value)} belongs to job {found[0]}, whose spec differs. Use another key.")
        if found:
            return Submitted(found[0], [f"job {found[0]} already has this key, so nothing new was submitted"])
    return None


def _needs(loop: CommitLoop, db: Connection, spec: JobSpec, user: str) -> tuple[list[Dependency], dict[int, Job]]:
    depends_on: list[Dependency] = []
    closed: dict[int, Job] = {}
    for kind, selectors in specs.dependencies_of(spec).items():
        if not (text := ",".join(filter(None, selectors))):
            continue
        try:
            parents = selection.resolve(db, text, user)
        except NotFound as error:
            raise BadInput(f"--{kind}: {error}") from None
        if kind == "after-each" and list(parents.values()) != [None]:
            raise BadInput("--after-each takes exactly one whole job. Name it like 12.")
        for parent, spans in parents.items():
            dependency_state = DependencyState.PENDING
            if parent not in loop.cluster.jobs:
                if (summary := queries.summary(db, parent)).pruned:
                    dependency_state = _dependency_state_of_pruned(parent, summary.state, kind)
                else:
                    closed[parent] = Job(loading.job_record(db, parent), saved=True)
            depends_on += [
                Dependency(0, parent, kind, position, dependency_state)
                for position in (positions(spans) if spans else [-1])
            ]
    return depends_on, closed


def _dependency_state_of_pruned(parent: int, state: State, kind: str) -> DependencyState:
    if kind == "after-each" and state is not State.SUCCEEDED:
        raise BadInput(f"--after-each: job {parent} was pruned, so its tasks' outcomes are gone. Drop the option.")
    return dependencies.dependency_state_after_end(kind, succeeded=state is State.SUCCEEDED)


def _notices(loop: CommitLoop, db: Connection, job: Job) -> list[str]:
    notices = []
    request, ledger = job.config.task_configs[0].request, loop.cluster.ledger
    if job.finished:
        wanted = (
            "end as it needs" if any(dependency.kind == "after-fail" for dependency in job.depends_on) else "succeed"
        )
        notices.append(f"job {job.id} was skipped, since what it depends on did not {wanted}")
    elif misfit := explainer.misfit(loop.cluster, job):
        notices.append(misfit)
    told = f"told of GPUs: {job.config.user}"
    if (
        not (request.gpu_count or request.context or request.replica)
        and any(ledger.gpu_workers.values())
        and not (loop.batch.facts.get(told) or fact(db, told, bool))
    ):
        loop.batch.facts[told] = True
        notices.append("this job asked for no GPU, so it will see none. Add --gpus 1 to get one. (Said only once.)")
    return notices
