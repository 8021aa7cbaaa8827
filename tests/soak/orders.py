"""The users' own record of what they asked for and got, which the audit reads. It also runs on the last release."""

import os
import time
from contextlib import suppress

import msgspec

from taskyard.model.errors import Unavailable


class Order(msgspec.Struct, kw_only=True):
    """One line before it is submitted, and another each time that more is known."""

    tag: str
    kind: str
    size: int
    rerun: str
    seconds: float = 0
    lines: int = 0
    daemon: bool = False
    failures: int = 0  # how many attempts of each task fail on purpose
    retries: int = 0
    after: int | None = None
    cancelled: bool = False
    job: int | None = None  # once the server has acknowledged it
    first_run: int | None = None  # the job that a resumed order joins
    received: list[int] = []  # the tasks whose right result came back
    wrong: list[str] = []
    answers: int = 0  # of a service

    def options(self):
        return {"name": self.tag, "rerun": self.rerun, "retries": self.retries}


class Book:
    """The file orders/NAME."""

    def __init__(self, name):
        self._file = os.open(f"orders/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, order):
        os.write(self._file, msgspec.json.encode(order) + b"\n")


def until_answered(request, **options):
    while True:
        with suppress(Unavailable):
            return request(**options)
        time.sleep(0.5)
