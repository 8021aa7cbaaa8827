"""Detect a trace's format from its content, and read it."""

from itertools import chain, islice

from taskyard.model.errors import BadInput
from taskyard.simulate import exported, lines, openb, sacct, swf
from taskyard.simulate.workload import Workload

HEAD_LINES = 50


def read(path: str, *, timed: bool = True) -> Workload:
    """Read a trace in any known format, with its jobs in order of arrival. Without `timed`, only sizes are needed."""
    name, rest = lines.name_of(path), lines.read(path)
    if not (head := list(islice(rest, HEAD_LINES))):
        raise BadInput(f"{name} is empty. Give a trace, such as the output of `taskyard export`.")
    if exported.looks_like(head):
        workload = exported.read(name, chain(head, rest))
    elif (at := lines.find_table(head, {"num_gpu", "gpu_milli"})) is not None:
        workload = openb.read_tasks(name, head[at:], rest, timed=timed)
    elif lines.find_table(head, {"cpu_milli"}) is not None:
        raise BadInput(f"{name} lists nodes, and no tasks. Give it as --cluster, beside a list of tasks.")
    elif (at := lines.find_table(head, sacct.KNOWN_COLUMNS)) is not None and not head[at][1].lstrip().startswith(";"):
        workload = sacct.read(name, head[at:], rest)
    elif swf.looks_like(head):
        workload = swf.read(name, chain(head, rest))
    else:
        raise BadInput(
            f"{name}, line {head[0][0]}, is in no format that is known.\nGive the output of `taskyard export` or of"
            " `sacct --parsable2` with its header, a log in Standard Workload Format, or Alibaba's list of tasks."
        )
    if not workload.arrivals:
        reasons = "".join(f" Skipped, as {reason}: {count:,}." for reason, count in workload.skipped.items())
        raise BadInput(f"{name} has no job that ran.{reasons} Give a trace with finished jobs.")
    if timed and not workload.has_times:
        raise BadInput(f"{name} has no creation_time and deletion_time, so it cannot be replayed. Add --fill 1.3.")
    workload.arrivals.sort(key=lambda arrival: (arrival.at, arrival.id))
    return workload
