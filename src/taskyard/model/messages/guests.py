"""The messages of `taskyard exec`. Its command is a guest of a running attempt, and is reached through a tunnel."""

import msgspec

from taskyard.model.command.recipe import Window

PIECE_BYTES = 64 * 1024  # the most input or output in one message
MAX_MESSAGE_BYTES = 2 * PIECE_BYTES


class Exec(msgspec.Struct, tag=True, frozen=True):
    """A tunnel's target: run a command with the attempt's directory, environment and resources."""

    command: list[bytes]
    window: Window | None = None  # the command gets a terminal of this size
    term: bytes = b""  # the kind of that terminal, for TERM
    env: dict[bytes, bytes] = {}  # variables that are added to the attempt's, or replace them


class Feed(msgspec.Struct, tag=True):
    """To a guest: the piece of input that was asked for. An empty one ends the input."""

    data: bytes


class Resize(msgspec.Struct, tag=True):
    """To a guest: its terminal has a new size."""

    window: Window


class Interrupt(msgspec.Struct, tag=True):
    """To a guest: Ctrl-C was pressed, and there is no terminal to pass that on."""


class Hungry(msgspec.Struct, tag=True):
    """From a guest: send the next piece of input. Unless it is typed, the command has read all earlier ones."""


class Printed(msgspec.Struct, tag=True):
    """From a guest: some of its output."""

    stream: int  # 1 for stdout, and 2 for stderr
    data: bytes


class Exited(msgspec.Struct, tag=True):
    """From a guest: its last message."""

    status: int  # as a shell would report it
    input_bytes: int = 0  # how much of its input it read
    error: str = ""  # why it could not be started


ToGuest = Feed | Resize | Interrupt
FromGuest = Hungry | Printed | Exited
