"""The signals that a keeper receives."""

import os
import signal


class SignalWatch:
    """Installs the keeper's signal handlers, and turns signals into something that its loop can poll."""

    def __init__(self) -> None:
        self.got_term = False  # whether TERM has arrived since the present attempt began
        # `descriptor` becomes readable on any signal, which is usually that a child has ended.
        self.descriptor, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # These are handled and not ignored, since a task would inherit their being ignored.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._note_term)

    def _note_term(self, *_: object) -> None:
        self.got_term = True
