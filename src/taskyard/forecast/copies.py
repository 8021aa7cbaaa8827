"""Do work on a copy of this process, so that it may change anything in memory.

`fork` copies a scheduler of any size in milliseconds, and copies all of it, also the state that is never saved.
"""

import ctypes
import gc
import os
import resource
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NoReturn, Self, TypeVar

import msgspec

from taskyard.model.errors import TaskyardError, error_for

T = TypeVar("T")
_RESULT, _REFUSAL, _BUG = b"=", b"-", b"!"  # the first byte of what a copy writes
_ANSWER_DESCRIPTOR = 3
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class CopyFailed(Exception):
    """A copy has met a bug, or was killed. The message has its traceback, if it left one."""


class Copy(Generic[T]):
    """A child process that calls one function, and writes the result to a pipe."""

    def __init__(self, work: Callable[[], T], kind: type[T]) -> None:
        """Start the process. It is killed when the `with` block ends, or when the calling thread does."""
        self._kind, parent = kind, os.getpid()
        self.output, writing = os.pipe()
        signals = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings():
                # Python warns of the locks of other threads. The child only computes, and takes none of them.
                warnings.simplefilter("ignore", DeprecationWarning)
                self._pid = os.fork()
                if not self._pid:
                    _serve(work, writing, parent)
        except OSError:
            os.close(self.output)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signals)
            os.close(writing)

    def result(self, written: bytes) -> T:
        """Decode all that the process has written to `output`, or raise its error."""
        mark, body = written[:1], written[1:]
        if mark == _REFUSAL:
            raise error_for(*msgspec.msgpack.decode(body))
        if mark == _RESULT:
            with suppress(msgspec.DecodeError):  # it was killed while it wrote
                return msgspec.msgpack.decode(body, type=self._kind)
        raise CopyFailed(body.decode(errors="replace") if mark == _BUG else "its process was killed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """End the process if it still runs, and wait until it has gone."""
        os.close(self.output)
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def cpu_seconds() -> float:
    """Return the CPU time of this process and of the copies that it has ended. In a new copy it begins at zero."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def on_copy(work: Callable[[], T], kind: type[T]) -> T:
    """Call `work` in a copy of this process, and return its result."""
    with Copy(work, kind) as copy, open(copy.output, "rb", closefd=False) as output:
        return copy.result(output.read())


def _serve(work: Callable[[], object], writing: int, parent: int) -> NoReturn:
    """Be the child: let go of all that the parent has open, do the work, and exit without any clean-up."""
    try:
        gc.freeze()  # no finalizer of the parent's objects may run here, and looking at them would copy their pages
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:
            os._exit(0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.dup2(writing, _ANSWER_DESCRIPTOR)
        os.closerange(_ANSWER_DESCRIPTOR + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        try:
            answer = _RESULT + msgspec.msgpack.encode(work())
        except TaskyardError as refusal:
            answer = _REFUSAL + msgspec.msgpack.encode((refusal.http_status, str(refusal)))
        except Exception:
            answer = _BUG + traceback.format_exc().encode(errors="replace")
        # The exit closes the pipe once the memory is freed, so the parent then has no time to wait for that.
        with open(_ANSWER_DESCRIPTOR, "wb", closefd=False) as output:
            output.write(answer)
    finally:
        os._exit(0)
