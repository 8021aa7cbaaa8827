"""Write history into a store, through the same batches as the server."""

import json
from collections import Counter
from itertools import groupby

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.api import OutputQuery
from taskyard.model.command.spec import JobSpec
from taskyard.model.messages.wire import STDOUT, Ended, Output
from taskyard.model.records import Attempt, Changes, JobChange
from taskyard.model.states import UNFINISHED, Cause
from taskyard.server.api.submitting import prepare
from taskyard.store import output, saving, task_rows
from taskyard.store.output import Arrival
from taskyard.store.saving import Batch


def _status(state):
    return task_rows.decode(json.dumps({"state": state, "held": state == "held", "paused": state == "paused"}))


def add_jobs(store, ids, states, *, user="ann", at=1.0, **spec):
    """Each job gets one task for each of `states`."""
    batch = Batch()
    runs = [(next(group)[0], _status(state)) for state, group in groupby(enumerate(states), key=lambda task: task[1])]
    spec = spec if "each" in spec else {"array": f"0-{len(states) - 1}"} | spec
    for job in ids:
        prepared = prepare(JobSpec(command=["echo", "{}"], **spec), user, None)
        prepared.config.id = prepared.new_job.id = job
        batch.new_jobs.append(prepared.new_job)
        is_open = not UNFINISHED.isdisjoint(states)
        batch.changes.jobs.append(JobChange(job, dict(Counter(states)), is_open, prepared.config, runs, not is_open))
    saving.commit(store, batch, at)


def arrival(position, data, *, offset=0, stream=STDOUT, number=1, job=1):
    return Arrival(job, number, Output((number, position), stream, offset, data))


def write(store, *arrivals):
    saving.commit(store, Batch(output=list(arrivals)), 1.0)


def page(store, span=(0, 10_000), **query):
    with store.reading() as db:
        pieces, cursor, more = output.Reader(store, db, 1, span, OutputQuery(**query)).page(parse_indexes("0-9999"))
    return b"".join(piece.data for piece in pieces), cursor, more


def end(store, *positions, number=1, job=1):
    keys = [(number, position) for position in positions]
    ends = [Ended(key, Cause.EXITED, 1.0, 2.0, 0, output_bytes=(1, 0)) for key in keys]
    attempts = [Attempt(job, each.key, number, "w", 1000, (), 1.0, each) for each in ends]
    saving.commit(store, Batch(Changes(attempts=attempts)), 1.0)
