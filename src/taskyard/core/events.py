"""Everything that can happen to the scheduler, as small records for `Scheduler.handle`.

The type in brackets is the result of handling the event. `handlers.py` leads from each event to its code.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from taskyard.core.lifecycle.control import ControlResult, Selection
from taskyard.core.state.services import ServiceName
from taskyard.model import api
from taskyard.model.access import Caller
from taskyard.model.call_graph import Ending, Task
from taskyard.model.calls import Append
from taskyard.model.command.spec import JobSpec
from taskyard.model.configuration.members import Engine, Member
from taskyard.model.configuration.settings import Value
from taskyard.model.job_config import JobConfig
from taskyard.model.messages import wire
from taskyard.model.records import ANYONES, Dependency, JobRecord, WorkerOwnership
from taskyard.model.signals import Whom
from taskyard.model.states import State
from taskyard.model.timing.calendar import Booked, NewBooking

R = TypeVar("R")


class Event(msgspec.Struct, Generic[R], frozen=True):
    """Something that has happened or is asked for. Handling it gives a result of the type `R`."""


# Jobs


class Accepted(NamedTuple):
    """The result of a submission."""

    job: int
    is_new: bool  # false if an equal context was already open, and is shared


class Submit(Event[Accepted], frozen=True):
    """A user submits a job. The scheduler takes `config` and `depends_on` over, and fills in the job's id."""

    spec: JobSpec
    config: JobConfig
    depends_on: Sequence[Dependency] = ()
    finished_parents: Sequence[JobRecord] = ()  # the jobs that it depends on and that have left memory
    pruned_parents: Mapping[int, State] = {}  # likewise, for those of which only the final state is stored
    submitter: int | None = None  # the job whose task made the request, if any


class Cancel(Event[ControlResult], frozen=True):
    """A user cancels tasks."""

    selection: Selection
    request: api.Cancel


class Hold(Event[ControlResult], frozen=True):
    """A user keeps tasks that have not started from starting."""

    selection: Selection


class Release(Event[ControlResult], frozen=True):
    """A user lets held tasks start, and paused ones go on."""

    selection: Selection
    only: api.Releasable | None = None


class Pause(Event[ControlResult], frozen=True):
    """A user freezes running tasks."""

    selection: Selection


class Signal(Event[ControlResult], frozen=True):
    """A user sends a signal to running tasks."""

    selection: Selection
    number: int
    to: Whom


class Update(Event[ControlResult], frozen=True):
    """A user changes what tasks ask for."""

    selection: Selection
    request: api.Update
    by_admin: bool = False
    wall_now: float = 0.0  # the Unix time, until which a job's old queue is charged
    begin_at: float | None = None  # the Unix time that the request's `begin` means


class Retry(Event[ControlResult], frozen=True):
    """A user runs again the tasks that did not succeed."""

    selection: Selection
    request: api.Retry
    user: str = ""
    token: str = ""  # the digest of that user's token
    by_admin: bool = False
    wall_now: float = 0.0  # the Unix time
    begin_at: float | None = None  # the Unix time that the request's `begin` means


class Requeue(Event[ControlResult], frozen=True):
    """A user lets tasks wait again, whether they run or have ended."""

    selection: Selection
    request: api.Requeue
    user: str = ""
    token: str = ""  # the digest of that user's token


class InputSent(Event[None], frozen=True):
    """The first piece of a job's piped input has reached the server."""

    job: int


class InputRead(Event[None], frozen=True):
    """A job's task has read this much of its piped input in all."""

    job: int
    read_bytes: int


class WallClock(Event[None], frozen=True):
    """The wall clock shows this time. It is due at `jobs.next_begin_at`, and while `calendar.needs_wall_clock`."""

    unix_seconds: float


class FailJob(Event[None], frozen=True):
    """A job that was submitted or reopened in this turn triggers a bug in Taskyard, and must fail."""

    job: int
    error: str


# Services


class ReplicasReady(Event[None], frozen=True):
    """A worker lists all of its services' replicas that answer."""

    worker: str
    keys: list[wire.Key]


class ServiceLoad(Event[None], frozen=True):
    """The server reports the requests that it has in flight for services, as they are in this turn."""

    demand: dict[ServiceName, float]  # how many there have been at once lately
    busy: dict[wire.Key, bool]  # the replicas that are in use; False for one with only open-ended connections


class StopService(Event[list[int]], frozen=True):
    """A user stops a service that exists. The result is the ids of its jobs."""

    name: ServiceName


# Python calls and contexts


class AddCalls(Event[int], frozen=True):
    """A client adds calls to a job for which `jobs.accepts` holds. The result is the job's new size.

    Afterwards `append` holds only the calls that the job did not have yet, for the driver to save.
    """

    append: Append
    endings: Mapping[Task, Ending] | None = None  # of the calls whose results they take, if those ended earlier


class DropUnjoined(Event[None], frozen=True):
    """A program has resumed, so the waiting calls of this earlier job are cancelled unless it has joined them."""

    job: int


class CloseJob(Event[None], frozen=True):
    """A client has finished or gone, so its job of calls takes no more, or its context is no longer deployed."""

    job: int


class Deploy(Event[None], frozen=True):
    """A user pins this many replicas of a context."""

    context: int
    replicas: int
    detach: bool  # the replicas outlast the client


class RetireReplicas(Event[None], frozen=True):
    """All clients of a context have gone for good, so its replicas end unless they are deployed."""

    context: int


class ContextAttended(Event[None], frozen=True):
    """A context has gained a connected client, or lost its last. This saves nothing, so it may come between turns."""

    context: int
    is_attended: bool


# Workers


class WorkerHello(Event[None], frozen=True):
    """A worker has connected, and lists the attempts that it has."""

    hello: wire.Hello
    welcome: wire.Welcome  # the first message that it is to get
    ownership: WorkerOwnership = ANYONES
    is_outdated: bool = False  # it speaks another protocol, and may only finish what it holds


class WorkerReport(Event[None], frozen=True):
    """A connected worker reports its load, and the attempts that it has started, ended or given back."""

    worker: str
    report: wire.Report
    sends_heartbeats: bool = True  # a simulated worker does not, and must never count as silent


class ReportsQueued(Event[None], frozen=True):
    """A worker's reports wait for a busy server, so it is not silent. It saves nothing, and may come between turns."""

    worker: str


class AcknowledgeReports(Event[None], frozen=True):
    """This turn takes in a worker's reports, so the worker is told after the commit that it may forget them."""

    worker: str
    last_number: int
    more_are_queued: bool = False


class WorkerDisconnected(Event[None], frozen=True):
    """A worker's connection has closed. Its attempts stay its own until it returns or is lost."""

    worker: str


class StopAttempt(Event[None], frozen=True):
    """The server has a reason of its own to stop an attempt, such as output that would fill its disk."""

    worker: str
    recall: wire.Recall


class GpusIdle(Event[None], frozen=True):
    """A worker has measured for how long all the GPUs of these attempts have been idle. Its others are busy."""

    worker: str
    seconds: dict[wire.Key, float]


class SetDraining(Event[None], frozen=True):
    """The server drains a worker, or resumes one that was drained or quarantined."""

    worker: str
    draining: bool


class AskDraining(Event[list[str]], frozen=True):
    """A user drains or resumes a worker that they may manage, or a machine. The result names the workers concerned."""

    name: str
    draining: bool
    caller: Caller
    reason: str = ""
    wall_now: float = 0.0  # the Unix time
    is_machine: bool = False


class Book(Event[Booked], frozen=True):
    """An admin books a machine, or some of its GPUs."""

    request: NewBooking
    period: tuple[float, float]  # its start and end in Unix seconds, which the driver has parsed
    by: str
    wall_now: float  # the Unix time


class CancelBooking(Event[None], frozen=True):
    """A user cancels a booking, or ends one that has begun."""

    booking: int
    caller: Caller


class ForgetWorker(Event[None], frozen=True):
    """A user declares an unreachable worker and its attempts dead."""

    worker: str
    caller: Caller | None = None  # None if the server does so itself


class ChangeSettings(Event[None], frozen=True):
    """An admin changes settings, all or none. None restores a default."""

    changes: Mapping[str, Value]
    wall_now: float = 0.0  # the Unix time, until which a queue that is removed is charged


# Pools


class PoolListed(Event[dict[str, bool]], frozen=True):
    """An engine has listed a pool's workers, after every start so far. Each name comes with the engine's remark.

    The result has the members to stop, and for each whether it is over and can be released after that.
    """

    engine: Engine
    pending: Mapping[str, str]
    running: Container[str]
    ended: Mapping[str, str]
    lost: Mapping[str, str] = {}  # given up by the engine, which did not see them end
    addresses: Sequence[str] = ()  # where the workers look for the server


class PoolFailed(Event[None], frozen=True):
    """A pool's engine cannot be used just now, so the pool backs off."""

    engine: Engine
    error: str
    unanswered: bool = False  # the engine did not answer, so its next listing ends the back-off


class StartMember(Event[Member | None], frozen=True):
    """The driver will start a wanted member once this is saved. The result is None if it is no longer wanted."""

    name: str
    server: str = ""  # the host and folder of the server that starts it


class MemberRefused(Event[None], frozen=True):
    """An engine has refused to start a member."""

    name: str
    error: str


class MembersGone(Event[None], frozen=True):
    """An engine has nothing left of these members."""

    names: Sequence[str]


class StopUnusedMembers(Event[None], frozen=True):
    """The server is stopping, so the pools' workers that have no task stop too."""
