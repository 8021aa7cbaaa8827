"""The requests that take machines out of general use: bookings and drains."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from taskyard.client.requests.base import BaseClient, named_path
from taskyard.client.submission.specs import to_struct
from taskyard.model import api
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted

if TYPE_CHECKING:
    from datetime import datetime, timedelta

    from taskyard.model.timing.calendar import Booked, NewDrain


class CalendarRequests(BaseClient):
    """The part of `Client` that books, drains and resumes machines."""

    def reserve(
        self,
        machine: str,
        *,
        start: str | datetime | timedelta = "now",
        until: str | datetime | timedelta,
        user: str | None = None,
        gpus: Iterable[int | str] = (),
        reason: str = "",
    ) -> Booked:
        """Book a machine for a user or, with no `user`, for maintenance. It needs an admin.

        `start` and `until` are written as for `begin`, and a duration counts from now. `gpus` has the ids of the GPUs
        to book in place of the whole machine. Tasks that already run there are not stopped.
        """
        from taskyard.model.timing.calendar import Booked, NewBooking, check_reason
        from taskyard.model.timing.periods import pinned_period

        first, last = pinned_period(_as_text(start), _as_text(until), time.time())
        ids = gpus.split(",") if isinstance(gpus, str) else gpus
        fields = {"machine": machine, "start": first, "until": last, "user": user, "reason": reason}
        request = to_struct(fields | {"gpus": [str(each).strip() for each in ids]}, NewBooking)
        check_reason(request.reason)
        return self._call("POST", "/bookings", Booked, request, repeatable=False)

    def bookings(self) -> list[api.BookingView]:
        """List the bookings that have not ended, the earliest first."""
        return self._call("GET", "/bookings", list[api.BookingView])

    def cancel_booking(self, id: int) -> None:
        """Cancel a booking, or end one that has begun. An admin may, and so may the user for whom it is."""
        if not ((text := str(id)).isascii() and text.isdecimal()):
            raise BadInput(f"{quoted(text)} is not the id of a booking. `taskyard bookings` lists them.")
        self._call("DELETE", f"/bookings/{text}", type(None), repeatable=False)

    def drain(self, name: str, *, reason: str = "") -> api.WorkerView:
        """Let one worker finish its tasks, and give it no new ones. Every user sees the `reason`."""
        return self._call("POST", named_path("worker", name, "/drain"), api.WorkerView, _new_drain(reason))

    def resume(self, name: str) -> api.WorkerView:
        """Give work to a drained or quarantined worker again."""
        return self._call("POST", named_path("worker", name, "/resume"), api.WorkerView)

    def drain_machine(self, host: str, *, reason: str = "") -> list[api.WorkerView]:
        """Drain a machine, and return the workers that this concerns.

        An admin drains all its workers, and any that attach there later. A user drains only their own.
        """
        return self._call("POST", named_path("host", host, "/drain"), list[api.WorkerView], _new_drain(reason))

    def resume_machine(self, host: str) -> list[api.WorkerView]:
        """Give work to a machine's workers again, except those that another user has drained."""
        return self._call("POST", named_path("host", host, "/resume"), list[api.WorkerView])


def _as_text(moment: str | datetime | timedelta) -> str:
    """Write a point in time, or a duration from now, as the command line takes it."""
    from datetime import datetime, timedelta

    if isinstance(moment, timedelta):
        return f"{moment.total_seconds():f}s"
    return moment.isoformat() if isinstance(moment, datetime) else str(moment)


def _new_drain(reason: str) -> NewDrain:
    """Return the checked body of a request to drain."""
    from taskyard.model.timing.calendar import NewDrain, check_reason

    request = to_struct({"reason": reason}, NewDrain)
    check_reason(request.reason)
    return request
