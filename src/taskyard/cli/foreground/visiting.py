"""Connect this process's streams to the command that `taskyard exec` runs inside a task."""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack, closing

from taskyard.cli.foreground.interactive import raw_terminal, window
from taskyard.cli.foreground.peeking import Source, standard_input
from taskyard.cli.foreground.progress import write_all
from taskyard.cli.terminal import tell
from taskyard.model.errors import Unavailable
from taskyard.model.messages import guests
from taskyard.model.messages.endpoint import Endpoint
from taskyard.model.messages.tunnels import ToTask
from taskyard.model.messages.wire import STDOUT
from taskyard.transport.tunnel import Tunnel, open_tunnel

_STDIN = 0


async def visit(endpoint: Endpoint, task: str, target: guests.Exec) -> int:
    """Run a command inside a task, relay its streams until it exits, and return its exit status."""
    try:
        tunnel = await open_tunnel(endpoint, ToTask(task, target))
    except OSError as error:
        raise Unavailable(f"no server answers at {endpoint} ({error}). Try again.") from None
    with closing(tunnel), ExitStack() as restoring:
        loop = asyncio.get_running_loop()
        if target.window:
            restoring.enter_context(raw_terminal())
            loop.add_signal_handler(signal.SIGWINCH, lambda: tunnel.send(guests.Resize(window())))
        else:
            loop.add_signal_handler(signal.SIGINT, _interrupt, tunnel)
        exited = await _relay(tunnel, _Input(tunnel, is_typed=target.window is not None))
    if exited.error:
        tell(f"error: {exited.error}")
    return exited.status


def _interrupt(tunnel: Tunnel) -> None:
    """Pass Ctrl-C on to the command. A second one ends this process, and so the command too."""
    tunnel.send(guests.Interrupt())
    asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)


async def _relay(tunnel: Tunnel, input: "_Input") -> guests.Exited:
    """Print the command's output and answer its requests for input, until it exits."""
    while True:
        try:
            message: guests.FromGuest = await tunnel.receive(guests.FromGuest)  # type: ignore[arg-type]
        except ConnectionError:
            raise Unavailable(
                "the command was cut off, because its task has ended or the connection has broken. See `taskyard ls`."
            ) from None
        if isinstance(message, guests.Printed):  # on a thread, since whoever reads it may pause for long
            stream = sys.stdout if message.stream == STDOUT else sys.stderr
            await asyncio.to_thread(write_all, message.data, stream.fileno())
        elif isinstance(message, guests.Hungry):
            input.send_next()
        else:
            input.consume_up_to(message.input_bytes)
            return message


class _Input:
    """Sends the standard input a piece at a time. Piped input is consumed only as far as the command has read it."""

    def __init__(self, tunnel: Tunnel, *, is_typed: bool) -> None:
        self._tunnel, self._is_typed = tunnel, is_typed
        self._source: Source | None = None if is_typed else standard_input()
        self._sent_bytes = self._consumed_bytes = 0

    def send_next(self) -> None:
        """Send the next piece, now or once there is one. The command has read all that came before."""
        self.consume_up_to(self._sent_bytes)
        if self._is_typed:
            asyncio.get_running_loop().add_reader(_STDIN, self._send_keys)
            return
        data, is_last = self._source.peek(0) if self._source else (b"", True)
        if data or is_last:
            asyncio.get_running_loop().remove_reader(_STDIN)
            self._tunnel.send(guests.Feed(piece := data[: guests.PIECE_BYTES]))
            self._sent_bytes += len(piece)
        else:
            asyncio.get_running_loop().add_reader(_STDIN, self.send_next)

    def _send_keys(self) -> None:
        """Send what has been typed, or hang up if the terminal has closed."""
        asyncio.get_running_loop().remove_reader(_STDIN)
        try:
            keys = os.read(_STDIN, guests.PIECE_BYTES)
        except OSError:
            keys = b""
        if keys:
            self._tunnel.send(guests.Feed(keys))
        else:
            self._tunnel.close()

    def consume_up_to(self, offset: int) -> None:
        """Remove from piped input what the command has read."""
        if self._source and offset > self._consumed_bytes:
            self._source.consume(offset - self._consumed_bytes)
            self._consumed_bytes = offset
