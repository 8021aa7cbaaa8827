"""Record which tasks of a job have started on each version of its source, as ranges and not as a row for each."""

import msgspec

from taskyard.model.addressing.spans import Span, Spans
from taskyard.model.records import Attempt
from taskyard.store.database import Connection, to_json

_MOST_SPANS = 2000


class Tasks(msgspec.Struct):
    """The tasks that have started on one version."""

    spans: list[Span] = []  # their positions
    is_cut: bool = False  # they were too scattered to keep them all
    is_snapshot: bool = False  # some of them ran a snapshot


def save(db: Connection, attempts: list[Attempt]) -> None:
    """Add the attempts whose workers have told their version."""
    groups: dict[tuple[int, str], list[Attempt]] = {}
    for attempt in attempts:
        if attempt.source:
            groups.setdefault((attempt.job, attempt.source[0]), []).append(attempt)
    for key, group in groups.items():
        row = db.execute("SELECT record FROM job_versions WHERE job = ? AND version = ?", key).fetchone()
        tasks = decode(row[0]) if row else Tasks()
        spans = Spans(tasks.spans)
        for attempt in group:
            spans.add(attempt.key[1], attempt.key[1] + (attempt.end.count if attempt.end else 1))
            tasks.is_snapshot |= bool(attempt.source and attempt.source[1])
        everything = list(spans)
        tasks.spans, tasks.is_cut = everything[:_MOST_SPANS], tasks.is_cut or len(everything) > _MOST_SPANS
        if row:
            db.execute("UPDATE job_versions SET record = ? WHERE job = ? AND version = ?", (to_json(tasks), *key))
        else:
            (last,) = db.execute("SELECT max(number) FROM job_versions WHERE job = ?", key[:1]).fetchone()
            db.execute("INSERT INTO job_versions VALUES (?, ?, ?, ?)", (*key, (last or 0) + 1, to_json(tasks)))


def decode(record: str) -> Tasks:
    return msgspec.json.decode(record, type=Tasks)
