"""`scancel`: cancel or signal jobs."""

import signal
from collections.abc import Callable, Iterator

from taskyard.client import BadInput, Client, NotFound, TaskyardError, Unavailable
from taskyard.model.api import ControlReply
from taskyard.model.signals import signal_number
from taskyard.slurm import notation, rows
from taskyard.slurm.options import Given, Grammar, tell, unsupported
from taskyard.slurm.outcomes import tell_pending, tell_problems

GRAMMAR = Grammar(
    "scancel",
    "[OPTIONS] [ID...]",
    summary="Cancel jobs, or send them a signal.",
    supported="""b,batch M,clusters= f,full n,name= jobname= me w,nodelist= p,partition= Q,quiet s,signal= t,state=
        u,user=""",
    ignored="ctld H,hurry v,verbose",
    refused={
        "A,account= q,qos= R,reservation= sibling= wckey=": "Choose by id, --user, --name or --partition.",
        "i,interactive": "See the jobs with squeue first.",
    },
)
_FILTERS = frozenset({"name", "jobname", "me", "nodelist", "partition", "state", "user"})
_IDS_AT_ONCE = 2000


def scancel(words: list[str]) -> int:
    """Run `scancel` with these arguments, and return its exit status."""
    given, others = GRAMMAR.read(words)
    ids = [each for word in others for each in notation.split(word) or [word]]
    if any("." in each for each in ids):
        raise unsupported("the id of a step", "Name its job.")
    if not ids and not _FILTERS & given.keys():
        raise BadInput("No job identification provided. Give ids, --name or --me.")
    named = list(map(notation.selectors, ids))
    for name in sorted(_FILTERS & given.keys() - {"me"}):
        if not given[name].strip(", "):  # as from an unset variable, which must not come to mean every job
            raise BadInput(f"--{name} is empty. Give a value.")
    number = signal_number(given["signal"]) if "signal" in given else None
    client = Client(revive=False)
    waiting = rows.state_names(given.get("state")) == {"PENDING"}
    only_signals = number not in (None, signal.SIGKILL)
    # A cancel can be told to spare the tasks of a job that have started, but a signal cannot.
    groups = _filtered(client, given, ids, waiting and not only_signals) if _FILTERS & given.keys() else named

    status = 0

    def act(tasks: list[str]) -> ControlReply:
        nonlocal status
        if only_signals:
            whom = "all" if "full" in given else "first" if "batch" in given else "marked"
            result = client.signal(tasks, number or 0, to=whom)
            status |= tell_problems("scancel", result)
            if not (result.changed or result.problems or "quiet" in given):
                tell("scancel", f"nothing of {', '.join(tasks[:3])} is running, so no signal was sent")
            return result
        result = client.cancel(tasks, waiting=waiting)
        tell_pending("scancel", result)
        if number and not result.finished and not waiting:
            client.signal(tasks, number)
        return result

    for problem in _act_in_batches(groups, act):
        status |= not isinstance(problem, NotFound)  # as in Slurm, a job that is not there has no need to be cancelled
        if "quiet" not in given or not isinstance(problem, NotFound):
            tell("scancel", f"error: {problem}")
    return status


def _act_in_batches(groups: list[list[str]], act: Callable[[list[str]], ControlReply]) -> Iterator[TaskyardError]:
    """Apply an action to many tasks in few requests, and yield the error for each that is refused.

    A refused request changes nothing, so it is made again in halves, and one bad id does not block the good ones.
    """
    tasks = [task for group in groups for task in group]
    pending = [tasks[at : at + _IDS_AT_ONCE] for at in range(0, len(tasks), _IDS_AT_ONCE)]
    while pending:
        try:
            act(some := pending.pop(0))
        except Unavailable:
            raise
        except TaskyardError as error:
            if len(some) == 1:
                yield error
            else:
                pending[:0] = [some[: len(some) // 2], some[len(some) // 2 :]]


def _filtered(client: Client, given: Given, ids: list[str], waiting: bool) -> list[list[str]]:
    """Return the selectors of the jobs or tasks that match the filters.

    Other users' jobs are included only if they are named by id, or their user is named. With `waiting`, the caller
    acts only on tasks that have not started, so a whole job can stand for its pending members.
    """
    wanted = rows.Filter(
        ids=",".join(ids) or None,
        mine="me" in given or not (ids or "user" in given),
        users=given.get("user"),
        names=given.get("name") or given.get("jobname"),
        partitions=given.get("partition"),
        states=given.get("state"),
        nodes=given.get("nodelist"),
    )
    found = rows.find(client, wanted, since=None)
    if "nodelist" in given or ("state" in given and not waiting) or any(notation.job_id(each)[1] for each in ids):
        return [notation.selectors(row.id) for row in found]
    return [[str(job)] for job in sorted({row.job.id for row in found})]
