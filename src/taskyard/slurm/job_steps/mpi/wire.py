"""The two text formats of PMI, the protocol by which an MPI library asks its launcher about the other ranks.

Version 1 has lines such as `cmd=get key=a`. Version 2 begins with one such line, and goes on with messages such as
`cmd=kvs-get;key=a;`, each after its length in six characters. Values are passed on exactly as they came.
"""

import re
import socket
from contextlib import suppress

from taskyard.slurm.job_steps.mpi.exchange import Broken

Message = dict[str, str]

_LENGTH_DIGITS = 6
_MOST_BYTES = 10**_LENGTH_DIGITS + _LENGTH_DIGITS
_SEND_SECONDS = 10.0


class Link:
    """The launcher's end of one task's socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(_SEND_SECONDS)  # while `srun` waits for one task, it forwards no signal
        self.version = 1
        self._received = ""  # what has come of the next messages

    def receive(self) -> bool:
        """Read what the task has sent. Return False if it has closed its end."""
        try:
            data = self.socket.recv(_MOST_BYTES)
        except ConnectionError:
            return False
        self._received += data.decode("latin-1")
        return bool(data)

    def next_message(self) -> Message | None:
        """Return the next whole message, if there is one. Raise ValueError if the task does not speak PMI."""
        if self.version == 1:
            line, newline, rest = self._received.partition("\n")
            if not newline:
                if len(line) > _MOST_BYTES:
                    raise ValueError("the line is too long")
                return None
            self._received = rest
            return dict(word.partition("=")[::2] for word in line.split(" ") if word)
        if len(self._received) < _LENGTH_DIGITS:
            return None
        end = _LENGTH_DIGITS + max(int(self._received[:_LENGTH_DIGITS]), 0)
        if len(self._received) < end:
            return None
        text, self._received = self._received[_LENGTH_DIGITS:end], self._received[end:]
        return dict(pair.partition("=")[::2] for pair in re.findall("(?:[^;]|;;)+", text))

    def send(self, command: str, **fields: object) -> None:
        """Send a message, unless the task has gone. Raise Broken if it does not take it."""
        pairs = [f"{name}={value}" for name, value in ({"cmd": command, "rc": 0} | fields).items()]
        if self.version == 1:
            text = " ".join(pairs) + "\n"
        else:
            body = ";".join(pairs) + ";"
            text = str(len(body)).ljust(_LENGTH_DIGITS) + body
        try:
            with suppress(ConnectionError):
                self.socket.sendall(text.encode("latin-1"))
        except TimeoutError:
            raise Broken("a task writes to the descriptor in PMI_FD, and does not read the answers") from None
