"""Convert `sbatch --mail-type` and `--mail-user` into a job's notifications."""

from taskyard.client import BadInput, Client
from taskyard.model.command.spec import JobSpec
from taskyard.model.notifications import targets
from taskyard.model.text import quoted
from taskyard.slurm.options import Given, listed

_EVENTS = {
    "BEGIN": ["start"],
    "END": ["end"],
    "FAIL": ["fail"],
    "ALL": ["start", "end", "fail"],
    "INVALID_DEPEND": ["fail"],
    "TIME_LIMIT": ["fail"],
}
_IGNORED = ("REQUEUE", "STAGE_OUT", "TIME_LIMIT_50", "TIME_LIMIT_80", "TIME_LIMIT_90", "ARRAY_TASKS")


def subscribe(client: Client, spec: JobSpec, given: Given) -> list[str]:
    """Set the job's targets and events from the mail options, and return notices about what has no effect.

    Mail that cannot be sent never keeps a script from running, since scripts move between clusters.
    """
    kinds = [kind.upper() for kind in listed(given.get("mail-type"))]
    for kind in kinds:
        if kind not in (*_EVENTS, *_IGNORED, "NONE"):
            raise BadInput(f"--mail-type: {quoted(kind)} is not known. Give NONE, or some of BEGIN, END, FAIL and ALL.")
    if "NONE" in kinds:
        spec.notify = [targets.NONE]
        return []
    ignored = [kind for kind in kinds if kind in _IGNORED]
    notices = [f"ignoring --mail-type={','.join(ignored)}, for which Taskyard sends nothing"] if ignored else []
    if not (events := list(dict.fromkeys(event for kind in kinds for event in _EVENTS.get(kind, ())))):
        return notices
    setup = client.notifications()
    if setup.targets and not (setup.has_mail and "mail-user" in given):
        spec.notify_on = events
        return notices
    if not setup.has_mail:
        return ["ignoring --mail-type, since mail is not set up; see `taskyard notify mail --help`"]
    addresses = [f"mailto:{each}" for each in listed(given.get("mail-user")) or [client.identity().user]]
    if not all(targets.is_mail_address(each) and ("@" in each or setup.mail_domain) for each in addresses):
        return ["ignoring --mail-type, since there is no whole address to send to; give one with --mail-user"]
    spec.notify, spec.notify_on = addresses, events
    return notices
