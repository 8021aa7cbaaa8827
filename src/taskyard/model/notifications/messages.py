"""What is stored, sent and shown of notifications. Times are Unix seconds."""

from typing import Literal

import msgspec

from taskyard.model.states import State


class Subscription(msgspec.Struct, frozen=True):
    """Who is to be told of which events, for one job or as a user's default."""

    targets: list[str]
    events: list[str]  # of start, end and fail
    trusted: bool  # the server's owner named the targets, so `notify_allowed` does not apply


class Message(msgspec.Struct, kw_only=True):
    """The JSON that a webhook gets. Other targets get its `text`."""

    id: str  # the same each time that this message is sent, so that a receiver can drop repeats
    event: str  # start, end or fail
    job: int
    name: str
    user: str
    queue: str
    state: State
    counts: dict[State, int]  # the number of tasks in each state
    exit_code: int | None  # of a job with one task, once that has exited
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    text: str  # a sentence for people


class DeliveryView(msgspec.Struct, kw_only=True):
    """What has become of one message for one target."""

    target: str  # without its secrets
    event: str
    state: Literal["pending", "retrying", "delivered", "failed"]
    tries: int
    error: str | None  # why the last try failed
    delivered_at: float | None
    next_try: float | None


class Mail(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The mail server through which `mailto:ADDRESS` is sent."""

    url: str  # for Apprise, such as mailtos://USER:PASSWORD@smtp.example.org?from=taskyard@example.org
    domain: str | None = None  # added to an address that has none


class Preference(msgspec.Struct, forbid_unknown_fields=True):
    """A request to set the caller's default notification."""

    targets: list[str]  # an empty list removes the default
    events: list[str] = []  # by default end. With the one word `none`, only jobs that name their events notify


class MailChange(msgspec.Struct, forbid_unknown_fields=True):
    """A request to set up the mail server."""

    mail: Mail | None  # null removes it


class NotificationSetup(msgspec.Struct, kw_only=True):
    """The caller's default notification, and the targets that the caller may name."""

    targets: list[str]  # of the default, without their secrets
    events: list[str]  # of the default
    allowed: list[str] | None  # the setting `notify_allowed`; null for the server's owner, who may name any target
    has_mail: bool  # whether `mailto:ADDRESS` works
    mail_domain: str | None  # added to an address that has none
