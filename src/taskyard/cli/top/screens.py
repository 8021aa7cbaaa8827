"""The screens that `top` opens for one job or task: its output, why it waits, and whether to cancel it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer, Static

from taskyard.cli.describing import why_lines
from taskyard.model.api import JobView, OutputPage, OutputQuery, ShowQuery, Why
from taskyard.model.errors import TaskyardError
from taskyard.model.text import printable
from taskyard.web import output
from taskyard.web.calling import Api

REFRESH_SECONDS = 2.0
Read = Callable[[], Awaitable[list[Text]]]


def plain(text: str, style: str = "") -> Text:
    """Return text that is shown as it is, whatever markup or control characters it has."""
    return Text(printable(text), style)


class Reader(Screen[None]):
    """Shows some lines, and reads them again every few seconds unless they are scrolled back."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "Back")]

    def __init__(self, title: str, read: Read) -> None:
        super().__init__()
        self._heading, self._read = title, read
        self._title, self._lines = Static(plain(title), classes="title"), Static()
        self._view = VerticalScroll(self._lines)
        self._is_reading = False

    def compose(self) -> ComposeResult:
        yield from (self._title, self._view, Footer())

    def on_mount(self) -> None:
        self._view.focus()
        self.watch(self._view, "scroll_y", self._show_pause)
        self.set_interval(REFRESH_SECONDS, self._begin_reading)
        self._begin_reading()

    def _is_paused(self) -> bool:
        return self._view.scroll_y < self._view.max_scroll_y - 1

    def _show_pause(self) -> None:
        self._title.update(plain(self._heading + " (paused; press End to follow)" * self._is_paused()))

    def _begin_reading(self) -> None:
        if not (self._is_reading or self._is_paused()):
            self._is_reading = True
            self.run_worker(self._update())

    async def _update(self) -> None:
        try:
            lines = await self._read()
        except TaskyardError as error:
            lines = [plain(line, "red") for line in str(error).splitlines()]
        self._lines.update(Text("\n").join(lines))
        self._view.scroll_end(animate=False)
        self._is_reading = False


def logs_of(api: Api, name: str) -> Reader:
    """Return the screen that follows the output of a job or task."""
    tail = output.Tail(OutputQuery())

    async def read() -> list[Text]:
        shown = await tail.look(partial(api.get, f"/jobs/{name}/output", OutputPage))
        job = await api.get(f"/jobs/{name}", JobView, ShowQuery(limit=1))
        is_many = "." not in name and sum(job.counts.values()) > 1
        notes = await output.files(api, job, None if is_many else next(iter(job.tasks), None))
        if shown.is_cut:
            notes.append(f"{output.CUT} `taskyard logs {name}` prints all of it.")
        lines = [plain(note, "yellow") for note in notes]
        for line in shown.lines:
            lines.append(plain(f"{job.id}.{line.task}  " * is_many, "dim") + plain(line.text))
        return lines or [plain("Nothing has been printed.", "dim")]

    return Reader(f"Output of {name}", read)


def why_of(api: Api, job: str) -> Reader:
    """Return the screen that says why a job waits."""

    async def read() -> list[Text]:
        return list(map(plain, why_lines(await api.get(f"/jobs/{job}/why", Why))))

    return Reader(f"Why job {job} waits", read)


class Confirmation(ModalScreen[bool]):
    """Asks whether to cancel a job or task, and says what that would do."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape,q", "dismiss(False)", "No"),
    ]

    def __init__(self, question: str, sentences: list[str]) -> None:
        super().__init__()
        parts = [plain(question, "bold"), plain(" ".join(sentences)), plain("y: cancel it    n: go back", "cyan")]
        self._text = Text("\n\n").join(parts)

    def compose(self) -> ComposeResult:
        yield Static(self._text, id="question")
