"""What an agent and a collector say to each other: one line of JSON for each message."""

import msgspec

from taskyard.model.code.record import Project
from taskyard.worker.host.accounts import Account


class Charge(msgspec.Struct):
    """The first message to a collector: which work folder it looks after."""

    key: str  # of the work folder
    project: Project
    patterns: list[str]  # of --collect
    account: Account | None  # that it switches to; None for the worker's own


class Deliver(msgspec.Struct):
    """Tells a collector to deliver what has changed in its work folder."""

    job: int  # whose files those are
    server: bytes  # the TASKYARD_SERVER of that job's tasks
    everything: bool = True  # no task is running there, so files that are still open are delivered too


class Delivered(msgspec.Struct):
    """A collector's answer."""

    scan_seconds: float = 0.0  # how long it took to find the changes
    problem: str = ""  # why some files were not delivered
    remark: str = ""  # what else the job's owner should know
