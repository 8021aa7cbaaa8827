"""The undocumented part of `websockets` that Taskyard uses."""

from collections.abc import Callable

from websockets import frames

# XORs data with a mask of four bytes. It is the library's function in C, wherever that is installed.
apply_mask: Callable[[bytes, bytes], bytes] = frames.apply_mask  # type: ignore[attr-defined]
