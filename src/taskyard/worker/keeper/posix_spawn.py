"""Start a program with every signal at its default action.

`os.posix_spawn` cannot do that. glibc's `posix_spawn` leaves its two internal signals, 32 and 33, ignored in the child
unless the caller names them, and Python refuses to name them. So this module calls the C function itself.
"""

import ctypes
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import compress, count
from operator import ne

from taskyard.system import process_state
from taskyard.system.process_state import libc

_SET_PROCESS_GROUP, _SET_SIGNAL_DEFAULTS = 0x02, 0x04
_OPAQUE_WORDS = 128  # more than any C library needs for its attributes or its file actions
_SIGNAL_SET_BYTES, _KERNEL_SIGNAL_SET_BYTES = 128, 8
_FIRST_INTERNAL_SIGNAL = 32
_Opaque = ctypes.c_long * _OPAQUE_WORDS

_attributes = _Opaque()
libc.posix_spawnattr_init(_attributes)
libc.posix_spawnattr_setflags(_attributes, _SET_PROCESS_GROUP | _SET_SIGNAL_DEFAULTS)
libc.posix_spawnattr_setsigdefault(_attributes, b"\xff" * _SIGNAL_SET_BYTES)


class Spawner:
    """Starts programs one after another, and reuses the C structures that they have in common."""

    def __init__(self) -> None:
        self._streams: Sequence[int] = ()  # the descriptors that the last program was given
        self._actions = _Opaque()  # the file actions that make them its stdin, stdout and stderr
        libc.posix_spawn_file_actions_init(self._actions)
        self._names: list[bytes] = []  # of the environment variables
        self._values: list[bytes] = []
        self._entries = _strings([])  # the same, as NAME=value
        self._pid = ctypes.pointer(ctypes.c_int())

    def spawn(
        self, program: bytes, argv: Sequence[bytes], environment: Mapping[bytes, bytes], streams: Sequence[int]
    ) -> int:
        """Start `program` in a process group of its own, with `streams` as its first descriptors. Return its pid."""
        if streams != self._streams:
            self._set_streams(streams)
        self._set_environment(environment)
        _check(libc.posix_spawn(self._pid, program, self._actions, _attributes, _strings(argv), self._entries))
        return int(self._pid[0])

    def _set_streams(self, streams: Sequence[int]) -> None:
        self._streams = ()
        libc.posix_spawn_file_actions_destroy(self._actions)
        libc.posix_spawn_file_actions_init(self._actions)
        for number, descriptor in enumerate(streams):
            _check(libc.posix_spawn_file_actions_adddup2(self._actions, descriptor, number))
        self._streams = streams

    def _set_environment(self, environment: Mapping[bytes, bytes]) -> None:
        names, values = list(environment), list(environment.values())
        if names == self._names:
            for at in compress(count(), map(ne, values, self._values)):
                self._entries[at] = names[at] + b"=" + values[at]
        else:
            self._entries = _strings([*map(b"=".join, environment.items())])
        self._names, self._values = names, values


def _strings(words: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """Return the words as a C array that ends in NULL."""
    array = (ctypes.c_char_p * (len(words) + 1))()
    array[:-1] = [*words]
    return array


def _check(number: int) -> None:
    """Raise OSError if a C function has returned an error number."""
    if number:
        raise OSError(number, os.strerror(number))


def reset_signals() -> None:
    """Undo what this process's starter blocked or ignored, which a forked task would inherit."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ignored = int(process_state.status_field("SigIgn") or b"0", 16)
    for internal in range(_FIRST_INTERNAL_SIGNAL, signal.SIGRTMIN):
        if ignored >> (internal - 1) & 1:
            with suppress(OSError):  # on an architecture whose system calls are not listed, they stay ignored
                process_state.system_call("rt_sigaction", internal, bytes(64), 0, _KERNEL_SIGNAL_SET_BYTES)
