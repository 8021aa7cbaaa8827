"""What the core knows of a job, apart from its tasks' statuses and its dependencies.

These are stored as JSON, so their encoded field names must not change.
"""

import msgspec

from taskyard.model.command.service import ServiceRules
from taskyard.model.resources import TaskConfig
from taskyard.model.states import Rerun

DEFAULT_QUEUE = "default"
# The queues that a job has left while workers had its tasks, oldest first, each with the Unix time at which it left.
EarlierQueues = tuple[tuple[str, float], ...]


class Calls(msgspec.Struct, omit_defaults=True):
    """The part of a job's config that only a job of Python calls has."""

    detach: bool = False  # the calls go on, and their results are kept, after their client has gone
    group: str = ""  # names the executor, whose jobs count together against `max_running`
    context: int | None = None  # the id of the job whose replicas run these calls
    parent: tuple[int, int] | None = None  # the job and position of the task that submitted them, if one did
    elders: tuple[tuple[int, int], ...] = ()  # if the parent is a nested call: the tasks above it, nearest first
    has_futures: bool = False  # its large results are kept until the client releases them
    has_links: bool = False  # some of its calls take the results of other calls
    resume: str = ""  # the name under which a later run of the program finds these calls
    droppable: bool = False  # such a run may cancel the waiting calls that it does not want


class Replicas(msgspec.Struct):
    """The part of a job's config that only a context has."""

    key: str  # equal for contexts that one user's clients may share
    name: str  # as shown to users
    max_replicas: int | None  # how many may be loaded at once
    keep_seconds: float  # for how long an idle replica stays loaded
    call: str = ""  # the name with its arguments, which are private
    pinned: int = 0  # how many replicas are kept loaded even with no calls
    pin_lasts: bool = False  # the pin outlasts the client that set it
    origin: str = ""  # unless it is deployed, only clients with the same `ReplicaSpec.origin` share it
    client: str = ""  # the session of the process that submitted it


class JobConfig(
    msgspec.Struct,
    kw_only=True,
    omit_defaults=True,
    rename={"task_configs": "terms", "shown_config_index": "shown_terms"},
):
    """All that the core knows of a job, apart from its tasks' statuses and its dependencies."""

    id: int
    user: str  # its owner
    by_admin: bool = False  # an admin submitted it, so its tasks may run as root
    token: str = ""  # the digest of its submitter's token; revoking that also revokes its tasks' credential
    revivals: int = 0  # how often it was made to run again after it had finished; each has a credential of its own
    queue: str = DEFAULT_QUEUE
    earlier_queues: EarlierQueues = ()
    indexes: str  # the numbers by which users know its tasks, such as 0-99
    task_configs: list[TaskConfig]  # what its tasks ask for; only ever appended to, since statuses index it
    shown_config_index: int = 0  # the latest of those that was set for the whole job
    max_running: int | None = None  # how many of its tasks may run at once
    max_fails: int | None = None  # after this many have failed, the rest are skipped
    retries: int = 0  # how often each task is tried again after a failure
    rerun: Rerun = Rerun.IF_DEAD  # whether a task runs again after its worker is lost
    sent_input: bool = False  # a client has piped input to it
    input_read_bytes: int | None = None  # how much of that the task has read; None where it is not counted
    total_cpus: int | None = None  # whole CPUs, to be divided among its tasks
    calls: Calls | None = None  # set if its tasks are Python calls
    replicas: Replicas | None = None  # set if it is a context, whose tasks are replicas
    service: ServiceRules | None = None  # set if it is a service, whose tasks are replicas of a command
    # The preemptible jobs whose tasks submitted it, however indirectly, each with the last assignment at that time.
    never_evicts: tuple[tuple[int, int], ...] = ()
    begin_at: float = 0.0  # the time that --begin or --every set for it, in Unix seconds; 0 if there is none
    awaits_begin: bool = False  # that time has yet to come
    notifies: bool = False  # the store has a subscription to its events
    accepting: bool = False  # more tasks may come, so it has not finished
    internal_error: str = ""  # set when a bug in Taskyard has failed the job, until it is run again

    @property
    def input_is_spent(self) -> bool:
        """Whether an attempt may have read input that a further attempt could not be given."""
        return self.sent_input and self.input_read_bytes != 0
