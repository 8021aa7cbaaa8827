"""The soak's tasks. Each leaves marks of its own in the current folder, which the audit trusts over the server.

A mark is a line in marks/TAG. A task also holds a lock for as long as any of its processes lives, and makes the mark
`overlap` if an earlier attempt still has it.
"""

import fcntl
import os
import time
from pathlib import Path
from typing import NamedTuple

import taskyard

FAILURE_STATUS = 3
_SCRIPT = """
mark() {{
    read now _ < /proc/uptime
    echo $1 $TASKYARD_INDEX $TASKYARD_JOB_ID $TASKYARD_INDEX $TASKYARD_ATTEMPT $TASKYARD_WORKER $$ $PPID $now \\
        >> marks/{tag}
}}
mark start
exec 9>> locks/{tag}.$TASKYARD_INDEX
flock --nonblock --conflict-exit-code 77 9; [ $? != 77 ] || mark overlap
echo {tag} $TASKYARD_INDEX
{body}
[ $TASKYARD_ATTEMPT -gt {failures} ] || {{ mark fail; exit {status}; }}
mark end
"""


class Mark(NamedTuple):
    kind: str  # start, overlap, fail or end
    number: int  # of the task within its order
    job: int
    index: int
    attempt: int
    worker: str
    pid: int
    parent: int
    at: float  # by `now`

    @classmethod
    def read(cls, line):
        return cls(*(kind(word) for kind, word in zip(cls.__annotations__.values(), line.split(), strict=True)))


def now():
    """The one clock that a shell can read without starting a process, which a fault could kill."""
    return float(Path("/proc/uptime").read_text().split()[0])


def script(order):
    body = ["(setsid sleep 9999 &)"] * order.daemon
    body += [f"seq {order.lines}"] * bool(order.lines) + [f"sleep {order.seconds}"] * bool(order.seconds)
    return _SCRIPT.format(tag=order.tag, body="\n".join(body), failures=order.failures, status=FAILURE_STATUS)


def output(order, number):
    return f"{order.tag} {number}\n".encode() + b"".join(b"%d\n" % n for n in range(1, order.lines + 1))


class Intended(Exception):
    pass


def call(tag, number, seconds, failures, payload, held="held"):
    job, index, attempt, worker = (os.environ[f"TASKYARD_{name}"] for name in ("JOB_ID", "INDEX", "ATTEMPT", "WORKER"))
    with open(f"marks/{tag}", "ab", buffering=0) as marks:

        def mark(kind):
            line = " ".join(map(str, Mark(kind, number, job, index, attempt, worker, os.getpid(), os.getppid(), now())))
            marks.write(f"{line}\n".encode())

        mark("start")
        try:
            fcntl.lockf(marks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except BlockingIOError:
            mark("overlap")
        time.sleep(seconds)
        if int(attempt) <= failures:
            mark("fail")
            raise Intended
        mark("end")
    return tag, number, payload[::-1], held


def call_after(earlier, tag, number, seconds, failures, payload, held):
    """A call of a tree. If it is not given its parent's result, its own is wrong too."""
    result = call(tag, number, seconds, failures, payload, held)
    return result if earlier == ((tag, parent_of(number), *result[2:]) if number else None) else earlier


def parent_of(number):
    return (number - 1) // 2


@taskyard.context(mem="100M", max_replicas=2, keep="5s")
def model(name):
    return name
