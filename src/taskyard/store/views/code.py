"""Read which versions of their source jobs have run, and which jobs have files to fetch."""

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.addressing.spans import Spans
from taskyard.model.code.record import CodeView, Project, VersionView
from taskyard.model.records import JobConfig
from taskyard.model.text import from_bytes
from taskyard.store.database import Connection
from taskyard.store.views.selection import Selection

_MOST_VERSIONS = 100
_MOST_RANGES = 200
_MOST_MIXED = 6


def code_view(db: Connection, config: JobConfig, project: Project, *, has_started: bool) -> CodeView:
    """Describe a job's code, with the tasks that have started on each version of it."""
    rows = db.execute(
        "SELECT version, max(is_snapshot) FROM attempt_versions WHERE job = ? GROUP BY version"
        " ORDER BY min(assignment), min(position)",
        (config.id,),
    ).fetchall()
    positions = {version: Spans() for version, _ in rows[:_MOST_VERSIONS]}
    query = "SELECT version, position, count FROM attempt_versions WHERE job = ? ORDER BY position"
    for version, position, count in db.scan(query, (config.id,)):
        if version in positions:
            positions[version].add(position, position + count)
    (files,) = db.execute(
        "SELECT count(DISTINCT path) FROM job_files WHERE job = ? AND record IS NOT NULL", (config.id,)
    ).fetchone()
    return CodeView(
        root=from_bytes(project.root),
        commit=project.commit,
        dirty=project.dirty,
        snapshot=project.is_pinned or any(is_snapshot for _, is_snapshot in rows),
        versions=max(len(rows), int(has_started)),  # Python calls report none, since they all import the same
        by_version=[
            VersionView(
                version=version,
                as_submitted=version == project.version,
                tasks=_indexes_at(config, spans),
                count=sum(stop - start for start, stop in spans),
            )
            for version, spans in positions.items()
        ],
        files=files,
    )


def _indexes_at(config: JobConfig, positions: Spans) -> str:
    """Write the indexes of the tasks at these positions as ranges."""
    indexes = parse_indexes(config.indexes)
    ranges: list[list[int]] = []
    for index in (indexes.index(position) for start, stop in positions for position in range(start, stop)):
        if ranges and ranges[-1][1] == index - 1:
            ranges[-1][1] = index
        elif len(ranges) == _MOST_RANGES:
            return _written(ranges) + ",..."
        else:
            ranges.append([index, index])
    return _written(ranges)


def _written(ranges: list[list[int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def jobs_with_mixed_code(db: Connection, selection: Selection) -> list[int]:
    """Return the first few of the selected jobs whose attempts have started on more than one version."""
    query = "SELECT min(version), max(version) FROM attempt_versions WHERE job = ?"
    return [job for job in selection if len(set(db.execute(query, (job,)).fetchone())) > 1][:_MOST_MIXED]


def jobs_with_files(db: Connection, selection: Selection) -> list[int]:
    """Return those of the selected jobs whose tasks have sent files back."""
    query = "SELECT 1 FROM job_files WHERE job = ? AND record IS NOT NULL LIMIT 1"
    return [job for job in selection if db.execute(query, (job,)).fetchone()]
