"""Read which versions of their source jobs have run, and which jobs have files to fetch."""

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.code.record import CodeView, Project, VersionView
from taskyard.model.job_config import JobConfig
from taskyard.model.text import from_bytes
from taskyard.store import versions
from taskyard.store.database import Connection
from taskyard.store.views.selection import Selection

_MOST_VERSIONS = 100
_MOST_RANGES = 200
_MOST_MIXED = 6


def code_view(db: Connection, config: JobConfig, project: Project, *, has_started: bool) -> CodeView:
    """Describe a job's code, with the tasks that have started on each version of it."""
    query = f"SELECT version, record FROM job_versions WHERE job = ? ORDER BY number LIMIT {_MOST_VERSIONS}"
    listed = {version: versions.decode(record) for version, record in db.execute(query, (config.id,)).fetchall()}
    (files,) = db.execute(
        "SELECT count(DISTINCT path) FROM job_files WHERE job = ? AND record IS NOT NULL", (config.id,)
    ).fetchone()
    return CodeView(
        root=from_bytes(project.root),
        commit=project.commit,
        dirty=project.dirty,
        snapshot=project.is_pinned or any(tasks.is_snapshot for tasks in listed.values()),
        versions=max(_count(db, config.id), int(has_started)),  # Python calls may report none, and all import the same
        by_version=[
            VersionView(
                version=version,
                as_submitted=version == project.version,
                tasks=_indexes_of(config, tasks),
                count=sum(stop - start for start, stop in tasks.spans),
            )
            for version, tasks in listed.items()
        ],
        files=files,
    )


def _count(db: Connection, job: int) -> int:
    """Return on how many versions a job's attempts have started."""
    return db.execute("SELECT max(number) FROM job_versions WHERE job = ?", (job,)).fetchone()[0] or 0


def _indexes_of(config: JobConfig, tasks: versions.Tasks) -> str:
    """Write the indexes of these tasks as ranges. A span of positions is halved until its indexes have no gaps."""
    indexes, waiting = parse_indexes(config.indexes), tasks.spans[::-1]
    ranges: list[list[int]] = []
    while waiting and len(ranges) < _MOST_RANGES:
        start, stop = waiting.pop()
        first, last = indexes.index(start), indexes.index(stop - 1)
        if last - first != stop - 1 - start:
            waiting += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        elif ranges and ranges[-1][1] == first - 1:
            ranges[-1][1] = last
        else:
            ranges.append([first, last])
    return _written(ranges) + ",..." * bool(waiting or tasks.is_cut)


def _written(ranges: list[list[int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def jobs_with_mixed_code(db: Connection, selection: Selection) -> list[int]:
    """Return the first few of the selected jobs whose attempts have started on more than one version."""
    return [job for job in selection if _count(db, job) > 1][:_MOST_MIXED]


def jobs_with_files(db: Connection, selection: Selection) -> list[int]:
    """Return those of the selected jobs whose tasks have sent files back."""
    query = "SELECT 1 FROM job_files WHERE job = ? AND record IS NOT NULL LIMIT 1"
    return [job for job in selection if db.execute(query, (job,)).fetchone()]
