"""The requests for work that nobody watches: schedules, and the settings of notifications."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from taskyard.client.requests.base import BaseClient
from taskyard.client.submission.specs import Id
from taskyard.model.errors import BadInput
from taskyard.model.notifications.messages import Mail, MailChange, NotificationSetup, Preference
from taskyard.model.text import quoted

if TYPE_CHECKING:
    from taskyard.model.timing.schedules import ScheduleView


class UnattendedRequests(BaseClient):
    """The part of `Client` that manages schedules and notifications."""

    def schedules(self) -> list[ScheduleView]:
        """List the schedules that `submit(..., every=...)` has made. Each has the id of its first run."""
        from taskyard.model.timing.schedules import ScheduleView

        return self._call("GET", "/schedules", list[ScheduleView])

    def pause_schedule(self, id: Id) -> ScheduleView:
        """Make no more runs of a schedule until it is resumed."""
        from taskyard.model.timing.schedules import ScheduleView

        return self._call("POST", f"{_path(id)}/pause", ScheduleView)

    def resume_schedule(self, id: Id) -> ScheduleView:
        """Let a paused schedule go on from its next time."""
        from taskyard.model.timing.schedules import ScheduleView

        return self._call("POST", f"{_path(id)}/resume", ScheduleView)

    def remove_schedule(self, id: Id) -> None:
        """Remove a schedule. Its runs whose time has come go on."""
        self._call("DELETE", _path(id), type(None), repeatable=False)

    def notifications(self) -> NotificationSetup:
        """Return your default notification, without its secrets, and the targets that you may name."""
        return self._call("GET", "/notifications", NotificationSetup)

    def set_default_notification(self, targets: str | Iterable[str], on: str | Iterable[str] = ()) -> NotificationSetup:
        """Notify these targets of each later job that names none. With no target, remove the default.

        `on` has some of `"start"`, `"end"` and `"fail"`, and is `"end"` by default.
        """
        from taskyard.client.submission import notifying

        return self._put("default", Preference(notifying.checked(targets), notifying.events(on)))

    def set_mail_server(self, url: str | None, *, domain: str | None = None) -> NotificationSetup:
        """Set the Apprise URL through which every user may send mail, or remove it with None. It needs an admin.

        `domain` is added to addresses that have none.
        """
        from taskyard.client.submission import notifying

        return self._put("mail", MailChange(None if url is None else Mail(notifying.checked(url)[0], domain)))

    def _put(self, part: str, request: msgspec.Struct) -> NotificationSetup:
        return self._call("PUT", f"/notifications/{part}", NotificationSetup, request)


def _path(id: Id) -> str:
    """Return the API path of a schedule, after checking its id."""
    if not ((text := str(id)).isascii() and text.isdecimal()):
        raise BadInput(f"{quoted(text)} is not the id of a schedule. `taskyard schedules` lists them.")
    return f"/schedules/{text}"
