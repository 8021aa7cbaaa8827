"""The API for each user's default notification, and for the mail server."""

import re

from taskyard.model.command.spec import about
from taskyard.model.errors import BadInput
from taskyard.model.notifications import targets
from taskyard.model.notifications.messages import Mail, MailChange, NotificationSetup, Preference, Subscription
from taskyard.model.text import quoted
from taskyard.server.api import submitting
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.notifications import subscribing

operations = Operations()


def _is_trusted(call: Call) -> bool:
    return subscribing.is_trusted(call.user, submitting.may_run_as_root(call.scheduler, call.caller))


@operations.add("GET", "/notifications", Rule.USER)
async def read_notifications(call: Call) -> NotificationSetup:
    """The caller's default notification, without its secrets, and the targets that the caller may name."""
    default, mail = await call.loop.query(
        lambda db: (subscribing.default_of(db, call.user), subscribing.mail_server(db))
    )
    return NotificationSetup(
        targets=list(map(targets.label, default.targets)) if default else [],
        events=default.events if default else [],
        allowed=None if _is_trusted(call) else call.scheduler.settings.notify_allowed,
        has_mail=mail is not None,
        mail_domain=mail.domain if mail else None,
    )


@operations.add("PUT", "/notifications/default", Rule.USER)
async def set_default_notification(call: Call, body: Preference) -> NotificationSetup:
    """Set or remove the notification for those of the caller's later jobs that name no target."""
    targets.check_targets(body.targets)
    targets.check_events(body.events)
    named = [each for each in dict.fromkeys(body.targets) if each != targets.NONE]

    def change() -> None:
        default = Subscription(named, body.events or ["end"], _is_trusted(call))
        with call.loop.store.reading() as db:
            subscribing.check_allowed(db, named, call.scheduler.settings.notify_allowed, trusted=default.trusted)
        call.loop.batch.facts[subscribing.default_fact(call.user)] = default

    await call.loop.apply(change)
    return await read_notifications(call)


@operations.add("PUT", "/notifications/mail", Rule.ADMIN)
async def set_mail_server(call: Call, body: MailChange) -> NotificationSetup:
    """Set or remove the mail server through which every user may send to `mailto:ADDRESS`."""
    if mail := body.mail:
        with about("the mail server"):
            targets.check_targets([mail.url])
        if not mail.url.lower().startswith(("mailto://", "mailtos://")):
            raise BadInput("the mail server's URL is not one for mail. Write it like mailtos://USER:PASSWORD@HOST.")
        if mail.domain is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", mail.domain):
            raise BadInput(f"--domain: {quoted(mail.domain)} is not a domain. Write it like example.org.")
    await call.loop.apply(lambda: call.loop.batch.facts.update({subscribing.MAIL_FACT: mail or Mail("")}))
    return await read_notifications(call)
