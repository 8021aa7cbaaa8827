"""Take a submission in: check it, recognise a repeat, give it to the scheduler, and word the notices."""

import hashlib
import os
import time
from dataclasses import dataclass

import msgspec

from taskyard.core.scheduler import JobInfo, Scheduler, events
from taskyard.model.access import Caller
from taskyard.model.addressing.spans import positions
from taskyard.model.api import Submitted
from taskyard.model.command import paging, spec_checks
from taskyard.model.command import spec as specs
from taskyard.model.command.items import PAGE_ITEMS, in_groups
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput, NotFound
from taskyard.model.job_config import JobConfig
from taskyard.model.records import Dependency, JobRecord
from taskyard.model.states import State
from taskyard.model.text import abridged, encode_json, quoted
from taskyard.model.timing.schedules import first_start, with_due_time
from taskyard.server.api import code_intake, inheritance, recurring
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.notifications import subscribing
from taskyard.store import commands, loading
from taskyard.store.database import Connection, fact
from taskyard.store.saving import NewJob
from taskyard.store.views import queries, selection

_LATE_SECONDS = 60.0  # a --begin that is further in the past is probably a mistake


@dataclass(slots=True)
class Prepared:
    """A submission that is checked and encoded, which is all the work that needs nothing of the scheduler."""

    spec: JobSpec
    config: JobConfig  # for the scheduler
    new_job: NewJob  # for the store
    spec_json: str = ""  # all of the spec, if a schedule is to submit it again


def prepare(spec: JobSpec, user: str, request: str | None) -> Prepared:
    """Check and encode a submission, outside the loop's turn. `request` is its Idempotency-Key, if it has one."""
    spec_checks.check(spec)
    begin_at = first_start(spec, now := time.time()) or 0.0
    run = spec if spec.every is None else with_due_time(spec, begin_at)
    command = commands.encode(run)  # checks the items, from which the name may come
    config = specs.job_config_of(spec, user)
    config.begin_at, config.awaits_begin = begin_at, begin_at > now
    new_job = NewJob(
        id=0,
        user=user,
        name=specs.name_of(spec),
        queue=config.queue,
        command=command,
        key=spec.key,
        fingerprint=_fingerprint(spec, config) if spec.key else None,
        request=request,
        serial_count=specs.serial_count(spec),
    )
    return Prepared(spec, config, new_job, "" if spec.every is None else encode_json(spec).decode())


def _fingerprint(spec: JobSpec, config: JobConfig) -> bytes:
    """Hash a spec, to tell whether a repeated --key is for the same job. What differs between shells is left out."""
    asked = dict.fromkeys(specs.Ask.__struct_fields__)  # these count as the task configs that they stand for
    env = dict(sorted(spec.env.items()))
    essence = msgspec.structs.replace(
        spec, base_env={}, env=env, stdin=False, process=None, begin=None, code=None, **asked
    )
    # The result equals the hash of the whole JSON. The items are hashed page by page, to keep memory low.
    marker = os.urandom(16).hex()
    encoded = encode_json([paging.with_listed(essence, [marker]), config.task_configs, config.queue])
    before, _, after = encoded.partition(f'"{marker}"'.encode())
    digest = hashlib.sha256(before)
    for number, page in enumerate(in_groups(specs.listed_items(spec) or (), PAGE_ITEMS)):
        digest.update(b", " * bool(number) + encode_json(page)[1:-1])
    digest.update(after)
    return digest.digest()


def submit(loop: CommitLoop, prepared: Prepared, submitter: int | None = None) -> Submitted:
    """Take the job in, in the loop's turn. `submitter` is the job whose task made the request, if any."""
    with loop.store.reading() as db:
        if earlier := _earlier(loop, db, prepared.new_job):
            return earlier
        event, found_by_name = submit_event(loop.scheduler, db, prepared, submitter)
        if prepared.spec.every is not None:
            recurring.check_count(db, prepared.config.user)
        subscription = subscribing.subscription_for(db, prepared.spec, prepared.config)
        prepared.config.notifies = subscription is not None
        given = prepared.spec.code
        code = code_intake.checked(loop, db, prepared.config.user, given) if given else None
        job_id, is_new = loop.scheduler.handle(event)
        if not is_new:  # an equal context is already open
            if code:
                code_intake.renew_context(loop, db, job_id, code)
            return Submitted(job_id)
        job, spec = loop.scheduler.jobs[job_id], prepared.spec
        prepared.new_job.id, prepared.new_job.queue = job.id, job.queue
        if spec.python and spec.python.replicas:
            loop.batch.values.lasting.append((job.id, spec.python.replicas.load))
        loop.batch.new_jobs.append(prepared.new_job)
        if code:
            loop.batch.new_code[job.id] = code
        notices = _notices(loop, db, job, event)
        if found_by_name:
            parents = f"job{'s' * (len(found_by_name) > 1)} {abridged(found_by_name)}"
            notices.insert(0, f"job {job.id} depends on {parents}")
        notices += inheritance.notices(loop.scheduler, job, spec.process, is_from_a_task=submitter is not None)
        if subscription:
            loop.batch.subscriptions[job.id] = subscription
        if spec.every is not None:
            name = prepared.new_job.name
            notices.append(recurring.add(loop.batch.schedules, spec, prepared.spec_json, prepared.config, name))
        if notices and spec.notices is not None:
            commands.add_notices(prepared.new_job.command, notices)
        return Submitted(job.id, notices)


def may_run_as_root(scheduler: Scheduler, caller: Caller) -> bool:
    """Whether the tasks of a job that this caller submits may run as root.

    A task passes that right on, except from a shared worker, where other users' tasks can read its credential.
    """
    parent = scheduler.jobs.info(caller.job or 0)
    if parent is None:
        return caller.is_admin
    owners = scheduler.jobs.workers(parent.id).values()
    return parent.by_admin and all(each.switches or not each.serves_all for each in owners)


def _earlier(loop: CommitLoop, db: Connection, new: NewJob) -> Submitted | None:
    """Return the answer for a submission that repeats an earlier one, by its Idempotency-Key or its --key."""
    for column, value in (("request", new.request), ("key", new.key)):
        if value is None:
            continue
        own_jobs = (job for job in loop.batch.new_jobs if job.user == new.user)
        unsaved = ((job.id, job.fingerprint) for job in own_jobs if getattr(job, column) == value)
        found = next(unsaved, None) or queries.earlier_submission(db, new.user, column, value)
        if found and column == "request":
            return Submitted(found[0])
        if found and found[1] != new.fingerprint:
            raise BadInput(f"--key {quoted(value)} belongs to job {found[0]}, whose spec differs. Use another key.")
        if found:
            return Submitted(found[0], [f"job {found[0]} already has this key, so nothing new was submitted"])
    return None


def submit_event(
    scheduler: Scheduler, db: Connection, prepared: Prepared, submitter: int | None
) -> tuple[events.Submit, list[int]]:
    """Make the event for a submission, with what the store knows of the jobs that it depends on.

    Also return those of the jobs that were found by their name.
    """
    found_by_name: list[int] = []
    depends_on: list[Dependency] = []
    finished: list[JobRecord] = []
    pruned: dict[int, State] = {}
    for kind, selectors in specs.dependencies_of(prepared.spec).items():
        if not selectors:
            continue
        try:
            parents, found = selection.resolve_dependency(db, selectors, prepared.config.user)
        except NotFound as error:
            raise BadInput(f"--{kind}: {error}") from None
        found_by_name += found
        if kind == "after-each" and list(parents.values()) != [None]:
            raise BadInput("--after-each takes exactly one whole job. Name it like 12.")
        for parent, spans in parents.items():
            depends_on += [Dependency(0, parent, kind, position) for position in (positions(spans) if spans else [-1])]
            if parent in scheduler.jobs:
                continue
            summary = queries.summary(db, parent)
            if not summary.pruned:
                finished.append(loading.job_record(db, parent))
            elif kind == "after-each" and summary.state is not State.SUCCEEDED:
                raise BadInput(
                    f"--after-each: job {parent} was pruned, so its tasks' outcomes are gone. Drop the option."
                )
            else:
                pruned[parent] = summary.state
    return events.Submit(prepared.spec, prepared.config, depends_on, finished, pruned, submitter), found_by_name


def _notices(loop: CommitLoop, db: Connection, job: JobInfo, event: events.Submit) -> list[str]:
    """Return what the submitter should know of a new job: that it was skipped, fits nowhere, or will see no GPU."""
    notices, request = [], job.request
    if job.is_finished:
        wanted = "end as it needs" if any(each.kind == "after-fail" for each in event.depends_on) else "succeed"
        notices.append(f"job {job.id} was skipped, since what it depends on did not {wanted}")
    elif misfit := loop.scheduler.reasons.misfit(job.id):
        notices.append(misfit)
    if event.spec.begin is not None and event.config.begin_at < time.time() - _LATE_SECONDS:
        notices.append(f"the time of --begin has passed, so job {job.id} may start at once")
    told = f"told of GPUs: {job.user}"
    is_plain = not (request.gpu_count or request.context or request.replica)
    if is_plain and loop.scheduler.workers.has_gpus() and not (loop.batch.facts.get(told) or fact(db, told, bool)):
        loop.batch.facts[told] = True
        notices.append("this job asked for no GPU, so it will see none. Add --gpus 1 to get one. (Said only once.)")
    return notices
