"""Describe a job's code in words, for the command line and the web pages."""

from collections.abc import Iterator

from taskyard.model.code.record import CodeView, VersionView
from taskyard.model.text import plural

_MOST_VERSIONS = 12


def code_facts(job: int, code: CodeView) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines that say which code a job has run, and whether it has files to fetch."""
    text = f"commit {code.commit[:12]}" if code.commit else "no commit yet"
    if code.dirty:
        text += f", with uncommitted changes (see `taskyard show {job} --diff`)"
    yield "code", f"a snapshot of {text}" if code.snapshot and code.commit else text
    if code.versions > 1:
        yield "versions", f"its tasks started on {code.versions:,} different versions of the source"
        for line in version_lines(code):
            yield "", line
    elif code.by_version and not code.by_version[0].as_submitted:
        yield "versions", "the source was changed between the submission and the start"
    if code.files:
        yield "files", f"{plural(code.files, 'file')} came back (see `taskyard fetch {job}`)"


def version_lines(code: CodeView) -> list[str]:
    """Return a line for each of the first few versions, with the tasks that started on it."""
    lines = list(map(_version_line, code.by_version[:_MOST_VERSIONS]))
    return [*lines, f"and {code.versions - len(lines):,} more"] if code.versions > len(lines) else lines


def _version_line(each: VersionView) -> str:
    name = each.version[:8] + (" (as submitted)" if each.as_submitted else "")
    return f"{name}: {'task' if each.count == 1 else 'tasks'} {each.tasks}"


def mix_warning(job: int, code: CodeView) -> str:
    """Return the warning for a job whose attempts started on several versions of the source."""
    lines = [f"the tasks of job {job} started on {code.versions:,} different versions of the source:"]
    lines += [f"  {line}" for line in version_lines(code)]
    if not code.snapshot:
        lines.append("Submit with --snapshot to run one version, however the files are edited later.")
    return "\n".join(lines)
