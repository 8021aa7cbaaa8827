"""The background server: `python -m taskyard.server HOME`, with its options on stdin.

It leaves the process that started it at once. Its stdout carries the reason that it cannot start, or closes empty
once it listens.
"""

import os
import signal
import sys

import msgspec

from taskyard.model.errors import TaskyardError
from taskyard.system.home import Home, ServerOptions


def main() -> None:
    """Detach from the parent process and serve, writing to stdout the reason if the server cannot start."""
    options = msgspec.json.decode(sys.stdin.buffer.read(), type=ServerOptions)
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from taskyard.server.main import serve

    try:
        serve(Home(sys.argv[1]), options, _close_stdout)
    except (TaskyardError, OSError) as error:
        sys.stdout.buffer.write(os.fsencode(str(error)))
        sys.exit(1)


def _close_stdout() -> None:
    """Tell whoever started the server that it listens, by pointing stdout away from their pipe."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


if __name__ == "__main__":
    main()
