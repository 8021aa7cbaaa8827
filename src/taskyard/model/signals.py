"""Parse the names of signals, and say which of a task's processes get one."""

import signal
from typing import Literal

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted

# Which of a task's processes get a signal: all, the one that was launched, or those that were started with
# MARK_VARIABLE set, as the steps of `srun` are.
Whom = Literal["all", "first", "marked"]
MARK_VARIABLE = "TASKYARD_MARKED"


def signal_number(text: str) -> int:
    """Read `USR1`, `SIGUSR1`, `-usr1` or `10`."""
    name = text.strip().upper().removeprefix("-")
    names = {each.removeprefix("SIG"): int(number) for each, number in signal.Signals.__members__.items()}
    numbers = {str(number): number for number in range(1, signal.NSIG)}
    if (number := (names | numbers).get(name.removeprefix("SIG"))) is None:
        raise BadInput(f"{quoted(text)} is not a signal. Give a name such as USR1, or a number; `kill -l` lists them.")
    return number


def exit_status(return_code: int) -> int:
    """Convert a process's return code to an exit status as a shell does: 128 + n after signal n."""
    return return_code if return_code >= 0 else 128 - return_code
