"""The live view of `top`, built on Textual."""

import asyncio
import time
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Static

from taskyard.cli.top import screens, tables
from taskyard.cli.top.pane import FRAME_LINES, Pane
from taskyard.cli.top.screens import plain
from taskyard.model.api import Cancel, ControlReply
from taskyard.model.errors import TaskyardError
from taskyard.model.reporting.outcomes import headline
from taskyard.web import questions
from taskyard.web.calling import Api

_NOTICE_SECONDS = 8.0
_OTHER_LINES = 2  # the summary and the keys


def share_lines(wanted: list[int], lines: int) -> list[int]:
    """Divide the lines evenly among the panes. What one pane does not want goes to the others."""
    given = [0] * len(wanted)
    for rank, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[at] = min(wanted[at], (lines - sum(given)) // (len(wanted) - rank))
    return given


class Overview(Screen[None]):
    """The summary and the four tables."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "Next table"),
        Binding("l,enter", "logs", "Logs"),
        Binding("w", "why", "Why"),
        Binding("c", "cancel(False)", "Cancel"),
        Binding("C", "cancel(True)", "Cancel job"),
        Binding("z", "zoom", "Zoom"),
        Binding("q", "app.quit", "Quit"),
    ]

    def __init__(self, api: Api, user: str | None) -> None:
        super().__init__()
        self._api, self._user = api, user
        self._panes = [Pane(name) for name in ("machines", "gpus", "running", "waiting")]
        self._top_line = Static(classes="title")
        self._summary = plain("")
        self._notice, self._notice_until = plain(""), 0.0  # it takes the summary's place until this monotonic time
        self._zoomed: Pane | None = None  # the pane that has the whole screen, if one does

    def compose(self) -> ComposeResult:
        yield from (self._top_line, *self._panes, Footer())

    def on_mount(self) -> None:
        self._panes[2].focus()
        self.run_worker(self._keep_looking())

    async def _keep_looking(self) -> None:
        """Update the tables every few seconds, or less often if the server is slow."""
        while True:
            began = time.monotonic()
            try:
                found = await tables.look(self._api, self._user)
                self._summary = plain(await tables.summary(self._api, found))
            except TaskyardError as error:
                self._summary = plain(f"Not updating: {error}", "bold red")
            else:
                for pane, table in zip(self._panes, tables.tables(found), strict=True):
                    pane.show(table)
            self._share_screen()
            await asyncio.sleep(min(max(screens.REFRESH_SECONDS, 5 * (time.monotonic() - began)), 20))

    def on_resize(self) -> None:
        self._share_screen()

    def _share_screen(self) -> None:
        """Show the notice or the summary, and give each table its lines. An empty table of GPUs is hidden."""
        has_notice = time.monotonic() < self._notice_until
        self._top_line.update(self._notice if has_notice else self._summary)
        top_lines = -(-len(self._notice if has_notice else self._summary) // max(self.size.width, 1))
        wanted = []
        for pane in self._panes:
            rows = len(pane.table.rows) if pane.table else 0
            pane.display = self._zoomed in (None, pane) and bool(rows or pane.id != "gpus")
            wanted.append((rows + FRAME_LINES if rows else 1) * pane.display)
        free_lines = max(self.size.height - _OTHER_LINES - max(top_lines - 1, 0), 0)
        for pane, lines in zip(self._panes, share_lines(wanted, free_lines), strict=True):
            pane.styles.height = lines

    def _tell(self, text: str, style: str = "bold") -> None:
        """Show a notice in the top line for a few seconds."""
        self._notice, self._notice_until = plain(" ".join(text.split()), style), time.monotonic() + _NOTICE_SECONDS
        self._share_screen()

    def _target(self) -> str | None:
        """Return the job or task under the cursor, and say so if there is none."""
        row = self.focused.selected if isinstance(self.focused, Pane) else None
        if row is None or row.target is None:
            self._tell("Select a task, a job or a held GPU first. Tab goes to the next table.")
        return row.target if row else None

    def action_zoom(self) -> None:
        self._zoomed = self.focused if self._zoomed is None and isinstance(self.focused, Pane) else None
        self._share_screen()

    def action_logs(self) -> None:
        if name := self._target():
            self.app.push_screen(screens.logs_of(self._api, name))

    def action_why(self) -> None:
        if name := self._target():
            self.app.push_screen(screens.why_of(self._api, name.partition(".")[0]))

    def action_cancel(self, whole_job: bool) -> None:
        if name := self._target():
            self.run_worker(self._cancel(name.partition(".")[0] if whole_job else name), group="cancel", exclusive=True)

    async def _cancel(self, name: str) -> None:
        """Cancel a job or task once the user has confirmed it, and report what came of that."""
        try:
            subject = await questions.subject(self._api, name)
            question = await questions.about_job(self._api, "cancel", subject)
            if not question.is_possible:
                self._tell(" ".join(question.sentences))
                return
            asking = f"Cancel {'task' if subject.task else 'job'} {name} ({subject.job.name}, of {subject.job.user})?"
            if await self.app.push_screen_wait(screens.Confirmation(asking, question.sentences)):
                result = await self._api.post(f"/jobs/{name}/cancel", ControlReply, Cancel())
                self._tell(" ".join([f"{name}: {headline('cancel', result)}.", *result.notices, *result.problems]))
        except TaskyardError as error:
            self._tell(str(error), "bold red")


class Top(App[None]):
    """The application, which opens on the overview."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]
    CSS = """
    Overview { overflow: hidden; }
    .title { height: auto; min-height: 1; background: $panel; }
    Confirmation { align: center middle; }
    #question { width: 72; max-width: 100%; height: auto; padding: 1 2; border: round $error; background: $surface; }
    """

    def __init__(self, api: Api, user: str | None) -> None:
        super().__init__()
        self._overview = Overview(api, user)

    def on_mount(self) -> None:
        self.push_screen(self._overview)
