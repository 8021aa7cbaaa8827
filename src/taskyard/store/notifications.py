"""Store notifications. A message is written in the commit that records its event, and is kept until it is delivered."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from taskyard.model.notifications import targets
from taskyard.model.notifications.messages import DeliveryView, Message, Subscription
from taskyard.model.records import Changes, JobChange
from taskyard.model.reporting.describing import describe_counts
from taskyard.model.states import State, in_order, job_state
from taskyard.model.text import printable
from taskyard.model.units import format_duration
from taskyard.store.database import Connection, Store, to_json

_MOST_SHOWN = 100


class Recipient(NamedTuple):
    """One user's target, whose messages are delivered in their order."""

    user: str
    target: str
    trusted: bool  # the server's owner named it


class Delivery(NamedTuple):
    """A message that is due."""

    id: int
    tries: int  # so far
    message: str  # JSON


class Try(NamedTuple):
    """The outcome of one try to deliver a message."""

    delivery: int
    error: str  # empty if the message arrived
    again_at: float | None  # when to try again; None once it has arrived or is given up


def record_events(db: Connection, new: Mapping[int, Subscription], changes: Changes, wall_time: float) -> bool:
    """Save new subscriptions, and a message for each event in these changes. Return whether there is any message.

    The jobs' own rows must be written first.
    """
    for job_id, subscription in new.items():
        db.execute("INSERT INTO subscriptions VALUES (?, ?, '')", (job_id, to_json(subscription)))
    if not (jobs := [job for job in changes.jobs if job.notifies]):
        return False
    started = {attempt.job for attempt in changes.attempts if attempt.started_at is not None}
    return any([_record_events_of(db, job, job.id in started, wall_time) for job in jobs])  # noqa: C419 - all must run


def _record_events_of(db: Connection, job: JobChange, has_started: bool, wall_time: float) -> bool:
    """Compare a job with what was last announced of it, and add the messages. Return whether there are any.

    A job that is retried starts and ends anew. So does the end of a lost job that turns out to have succeeded.
    """
    record, announced = db.execute("SELECT record, announced FROM subscriptions WHERE job = ?", (job.id,)).fetchone()
    states, now = [], announced if job.finished or announced == State.RUNNING else ""
    if has_started and not now:
        states.append(now := State.RUNNING)
    if job.finished and now != job_state(job.counts):
        states.append(now := job_state(job.counts))
    if now == announced:
        return False
    db.execute("UPDATE subscriptions SET announced = ? WHERE job = ?", (str(now), job.id))
    subscription = msgspec.json.decode(record, type=Subscription)
    messages = [_message(db, job, event, state) for state in states if (event := _event(subscription.events, state))]
    for message in messages:
        for target in subscription.targets:
            db.execute(
                "INSERT INTO deliveries (job, user, target, trusted, event, message, tries, due_at, error)"
                " VALUES (?, ?, ?, ?, ?, ?, 0, ?, '')",
                (job.id, message.user, target, subscription.trusted, message.event, to_json(message), wall_time),
            )
    return bool(messages)


def _event(wanted: list[str], state: State) -> str | None:
    """Return the event under which a job's new state is announced, or None if the user has not asked for it."""
    fitting = ["start"] if state is State.RUNNING else ["end"] if state is State.SUCCEEDED else ["fail", "end"]
    return next((event for event in fitting if event in wanted), None)


def _message(db: Connection, job: JobChange, event: str, state: State) -> Message:
    """Describe a job that has started or ended. The message has nothing of its command or its output."""
    name, user, queue, submitted_at, started_at, ended_at = db.execute(
        "SELECT name, user, queue, submitted_at, started_at, ended_at FROM jobs WHERE id = ?", (job.id,)
    ).fetchone()
    counts, exit_code = in_order(job.counts), None
    text = f"Job {job.id} ({printable(name)}) "
    if state is State.RUNNING:
        text, ended_at = f"{text}has started", None
    else:
        text += state if state in (State.SUCCEEDED, State.FAILED) else f"ended as {state}"
        text += f" after {format_duration(max(ended_at - started_at, 0))}" if started_at else ""
        if sum(counts.values()) > 1:
            text += f": {describe_counts(counts)}"
        elif state in (State.SUCCEEDED, State.FAILED):
            last = "SELECT exit_code FROM attempts WHERE job = ? ORDER BY assignment DESC LIMIT 1"
            (exit_code,) = db.execute(last, (job.id,)).fetchone() or (None,)
            if exit_code and state is State.SUCCEEDED:  # a service's replica, which was stopped as no longer needed
                exit_code = None
            text += f": exit status {exit_code}" if exit_code else ""
    return Message(
        id=os.urandom(16).hex(),
        event=event,
        job=job.id,
        name=name,
        user=user,
        queue=queue,
        state=state,
        counts=counts,
        exit_code=exit_code,
        submitted_at=submitted_at,
        started_at=started_at,
        ended_at=ended_at,
        text=f"{text}.",
    )


def waiting(db: Connection, now: float) -> tuple[list[Recipient], float | None]:
    """Return the recipients that have a message due, longest waiting first, and when the next of the others is due."""
    rows = db.execute(
        "SELECT user, target, trusted FROM deliveries WHERE due_at <= ? GROUP BY 1, 2, 3 ORDER BY min(due_at)", (now,)
    )
    recipients = [Recipient(user, target, bool(trusted)) for user, target, trusted in rows]
    return recipients, db.execute("SELECT min(due_at) FROM deliveries WHERE due_at > ?", (now,)).fetchone()[0]


def due_for(db: Connection, recipient: Recipient, now: float, most: int) -> list[Delivery]:
    """Read the first of a recipient's messages that are due."""
    rows = db.execute(
        "SELECT id, tries, message FROM deliveries INDEXED BY deliveries_by_due"
        " WHERE due_at <= ? AND user = ? AND target = ? AND trusted = ? ORDER BY due_at, id LIMIT ?",
        (now, *recipient, most),
    )
    return [Delivery(*row) for row in rows]


def record_tries(store: Store, tries: Sequence[Try], wall_time: float) -> None:
    """Save the outcomes of tries. A message that has outlasted its pruned job is deleted once it is settled."""
    with store.writing() as db:
        for delivery, error, again_at in tries:
            db.execute(
                "UPDATE deliveries SET tries = tries + 1, due_at = ?, delivered_at = ?, error = ? WHERE id = ?",
                (again_at, None if error else wall_time, error, delivery),
            )
            db.execute(
                "DELETE FROM deliveries WHERE id = ? AND due_at IS NULL"
                " AND (SELECT pruned FROM jobs WHERE jobs.id = deliveries.job) > 0",
                (delivery,),
            )


def prune(db: Connection, job: int) -> None:
    """Delete what is stored of a job's notifications, except the messages that have yet to be delivered."""
    db.execute("DELETE FROM subscriptions WHERE job = ?", (job,))
    db.execute("DELETE FROM deliveries WHERE job = ? AND due_at IS NULL", (job,))


def of_job(db: Connection, job: int) -> Iterator[DeliveryView]:
    """Describe a job's latest messages for the API, oldest first."""
    rows = db.execute(
        "SELECT target, event, tries, due_at, delivered_at, error FROM deliveries WHERE job = ?"
        f" ORDER BY id DESC LIMIT {_MOST_SHOWN}",
        (job,),
    )
    for target, event, tries, due_at, delivered_at, error in reversed(rows.fetchall()):
        is_settled = due_at is None
        yield DeliveryView(
            target=targets.label(target),
            event=event,
            state=("failed" if is_settled else "retrying") if error else ("delivered" if is_settled else "pending"),
            tries=tries,
            error=error or None,
            delivered_at=delivered_at,
            next_try=due_at,
        )
