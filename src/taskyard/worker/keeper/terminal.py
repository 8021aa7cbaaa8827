"""Open a pseudo-terminal for an interactive command."""

import os
import termios

from taskyard.model.command.recipe import Window

_IUTF8 = 0o40000  # Backspace erases a whole character; termios has no name for it before Python 3.13


def open_terminal(window: Window) -> tuple[int, int]:
    """Open a pseudo-terminal of this size, and return our side of it and the command's."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (window.rows, window.columns))
    input_modes, *other_modes = termios.tcgetattr(theirs)
    termios.tcsetattr(theirs, termios.TCSANOW, [input_modes | _IUTF8, *other_modes])
    return ours, theirs
