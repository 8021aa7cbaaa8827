"""What a check has found."""

from typing import Literal

import msgspec

Topic = Literal["installation", "connection", "versions", "workers", "disk", "GPUs", "systemd"]


class Finding(msgspec.Struct, frozen=True):
    """One result of a check. A problem stops work now, and a warning is about something that may."""

    topic: Topic
    level: Literal["ok", "warning", "problem"]
    text: str
    remedy: str = ""  # what to do about it


def ok(topic: Topic, text: str) -> Finding:
    return Finding(topic, "ok", text)


def warning(topic: Topic, text: str, remedy: str) -> Finding:
    return Finding(topic, "warning", text, remedy)


def problem(topic: Topic, text: str, remedy: str) -> Finding:
    return Finding(topic, "problem", text, remedy)


def from_error(topic: Topic, message: object) -> Finding:
    """Return a problem for one of Taskyard's error messages, each of which already names its remedy."""
    text, _, remedy = str(message).partition("\n")
    return problem(topic, text, remedy.replace("\n", " "))
