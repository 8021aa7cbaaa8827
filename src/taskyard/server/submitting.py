"""Take a submission in."""

import hashlib
from dataclasses import dataclass

import msgspec

from taskyard.core import dependencies, explain, intake
from taskyard.core.job import Job
from taskyard.core.yard import Yard
from taskyard.model import spec as specs
from taskyard.model.access import Caller
from taskyard.model.api import Submitted
from taskyard.model.errors import BadInput, NotFound
from taskyard.model.records import Need, Plan, Verdict
from taskyard.model.spans import positions
from taskyard.model.spec import JobSpec
from taskyard.model.states import State
from taskyard.model.text import encode_json, quoted
from taskyard.server import inheritance
from taskyard.server.loop import CommitLoop
from taskyard.store import commands, loading, queries, selection
from taskyard.store.database import Connection, fact
from taskyard.store.saving import NewJob


@dataclass(slots=True)
class Prepared:
    """A submission with all the work done that needs nothing of the core."""

    spec: JobSpec
    plan: Plan
    new_job: NewJob


def prepare(spec: JobSpec, user: str, request: str | None) -> Prepared:
    specs.check(spec)
    command = commands.encode(spec)  # checks the items, from which the name may come
    plan = specs.plan_of(spec, user)
    new_job = NewJob(
        id=0,
        user=user,
        name=specs.name_of(spec),
        queue=plan.queue,
        command=command,
        key=spec.key,
        fingerprint=_fingerprint(spec, plan) if spec.key else None,
        request=request,
    )
    return Prepared(spec, plan, new_job)


def _fingerprint(spec: JobSpec, plan: Plan) -> bytes:
    """Leaves out what merely differs from one shell to the next."""
    asked = dict.fromkeys(specs.Ask.__struct_fields__)  # these count as the terms that they stand for
    env = dict(sorted(spec.env.items()))
    essence = msgspec.structs.replace(spec, base_env={}, env=env, stdin=False, process=None, **asked)
    return hashlib.sha256(encode_json([essence, plan.terms, plan.queue])).digest()


def submit(loop: CommitLoop, prepared: Prepared, submitter: int | None = None) -> Submitted:
    """Take the job in, in the loop's turn. `submitter` is the job whose task made the request, if any."""
    with loop.store.reading() as db:
        if earlier := _earlier(loop, db, prepared.new_job):
            return earlier
        needs, closed = _needs(loop, db, prepared.spec, prepared.plan.user)
        job = intake.submit(loop.yard, prepared.spec, prepared.plan, needs=needs, closed=closed, submitter=submitter)
        if job.plan is not prepared.plan:  # an equal context is already open
            return Submitted(job.id)
        prepared.new_job.id, prepared.new_job.queue = job.id, job.plan.queue
        if prepared.spec.python and prepared.spec.python.replicas:
            loop.batch.values.lasting.append((job.id, prepared.spec.python.replicas.load))
        loop.batch.new_jobs.append(prepared.new_job)
        return Submitted(job.id, _notices(loop, db, job) + inheritance.notices(loop.yard, job, prepared.spec.process))


def may_run_as_root(yard: Yard, caller: Caller) -> bool:
    """A task passes that on, except from a shared worker, where other users' tasks can read its credential."""
    if (parent := yard.jobs.get(caller.job or 0)) is None:
        return caller.is_admin
    workers = (lane.worker.record.belonging for lane in parent.lanes.values())
    return parent.plan.by_admin and all(each.switches or not each.serves_all for each in workers)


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


def _needs(loop: CommitLoop, db: Connection, spec: JobSpec, user: str) -> tuple[list[Need], dict[int, Job]]:
    needs: list[Need] = []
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
            verdict = Verdict.PENDING
            if parent not in loop.yard.jobs:
                if (summary := queries.summary(db, parent)).pruned:
                    verdict = _verdict_of_pruned(parent, summary.state, kind)
                else:
                    closed[parent] = Job(loading.job_record(db, parent), saved=True)
            needs += [Need(0, parent, kind, position, verdict) for position in (positions(spans) if spans else [-1])]
    return needs, closed


def _verdict_of_pruned(parent: int, state: State, kind: str) -> Verdict:
    if kind == "after-each" and state is not State.SUCCEEDED:
        raise BadInput(f"--after-each: job {parent} was pruned, so its tasks' outcomes are gone. Drop the option.")
    return dependencies.verdict_after_end(kind, succeeded=state is State.SUCCEEDED)


def _notices(loop: CommitLoop, db: Connection, job: Job) -> list[str]:
    notices = []
    shape, ledger = job.plan.terms[0].shape, loop.yard.ledger
    if job.finished:
        wanted = "end as it needs" if any(need.kind == "after-fail" for need in job.needs) else "succeed"
        notices.append(f"job {job.id} was skipped, since what it depends on did not {wanted}")
    elif misfit := explain.misfit(loop.yard, job):
        notices.append(misfit)
    told = f"told of GPUs: {job.plan.user}"
    if (
        not (shape.gpu_count or shape.context or shape.replica)
        and any(ledger.gpu_workers.values())
        and not (loop.batch.facts.get(told) or fact(db, told, bool))
    ):
        loop.batch.facts[told] = True
        notices.append("this job asked for no GPU, so it will see none. Add --gpus 1 to get one. (Said only once.)")
    return notices
