"""What the server and a sender process tell each other, as JSON."""

import msgspec

from taskyard.model.notifications.targets import Reach


class Order(msgspec.Struct):
    """To a sender: deliver these messages to one target, in order."""

    target: str
    reach: Reach | None  # None lets it connect anywhere
    messages: list[str]  # each is a `Message` as JSON


class Outcome(msgspec.Struct, frozen=True):
    """From a sender, one line for each message: what became of it."""

    error: str = ""  # empty if it arrived. It never quotes the target
    is_final: bool = False  # another try would fail in the same way
    holds_for_all: bool = False  # the fault is the target's, so the remaining messages were not tried
