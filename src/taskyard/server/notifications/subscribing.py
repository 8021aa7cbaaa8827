"""Decide who is to be notified of a new job, and whether its submitter may name those targets."""

from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput, Forbidden
from taskyard.model.job_config import JobConfig
from taskyard.model.notifications import targets
from taskyard.model.notifications.messages import Mail, Subscription
from taskyard.model.notifications.targets import NONE
from taskyard.store.database import Connection, fact
from taskyard.system.home import account_name

MAIL_FACT = "mail server"


def default_fact(user: str) -> str:
    """Return the name of the stored fact that holds a user's default."""
    return f"default notification: {user}"


def default_of(db: Connection, user: str) -> Subscription | None:
    """Read a user's default notification, if they have one."""
    default = fact(db, default_fact(user), Subscription)
    return default if default and default.targets else None


def mail_server(db: Connection) -> Mail | None:
    """Read the mail server, if an admin has set one up."""
    mail = fact(db, MAIL_FACT, Mail)
    return mail if mail and mail.url else None


def is_trusted(user: str, by_admin: bool) -> bool:
    """Whether a request comes from the server's owner with an admin's rights, and so may name any target."""
    return by_admin and user == account_name()


def check_allowed(db: Connection, named: list[str], allowed: list[str], *, trusted: bool) -> None:
    """Refuse a target that this user may not name, or a mail address that nothing could be sent to."""
    if named == [NONE]:
        return
    for target in named:
        if targets.is_mail_address(target):
            if problem := mail_problem(mail_server(db), target):
                raise BadInput(problem)
        elif not trusted and targets.reach_of(target, allowed) is None:
            raise Forbidden(
                f"you may not send notifications to {targets.label(target)}. `taskyard notify` lists the targets that"
                " are allowed, and an admin can add more to the setting notify_allowed."
            )


def mail_problem(mail: Mail | None, target: str) -> str | None:
    """Say why no mail can be sent to `mailto:ADDRESS`, or return None if it can."""
    if mail is None:
        return "mail is not set up on this server. An admin can do that with `taskyard notify mail URL`."
    if "@" not in target and mail.domain is None:
        return f"{target} has no domain, and the server adds none. Give the whole address."
    return None


def subscription_for(db: Connection, spec: JobSpec, config: JobConfig) -> Subscription | None:
    """Return who is to be told of what, from a job's options and its user's default, or None for nobody."""
    if spec.python or NONE in spec.notify or NONE in spec.notify_on:
        return None
    if spec.notify:
        trusted = is_trusted(config.user, config.by_admin)
        return Subscription(list(dict.fromkeys(spec.notify)), spec.notify_on or ["end"], trusted)
    default = default_of(db, config.user)
    if default is None:
        return None
    events = spec.notify_on or ([] if spec.pty or spec.service or NONE in default.events else default.events)
    return Subscription(default.targets, events, default.trusted) if events else None


def check_submission(db: Connection, spec: JobSpec, config: JobConfig, allowed: list[str]) -> None:
    """Refuse a job that names a target which is not allowed, or that asks for events and has no target."""
    check_allowed(db, spec.notify, allowed, trusted=is_trusted(config.user, config.by_admin))
    if not spec.notify and spec.notify_on not in ([], [NONE]) and default_of(db, config.user) is None:
        raise BadInput("--notify-on needs a target. Add --notify TARGET, or set a default with `taskyard notify set`.")
