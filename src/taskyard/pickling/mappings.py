"""Map a file copy-on-write, so that a process pays only for the pages that it changes.

Before Python 3.13, `mmap.mmap` keeps a descriptor open for each mapping, and a program may hold thousands of results.
"""

import ctypes
import functools
import mmap
import weakref
from typing import Any

_MOST_MAPPINGS = 16_384  # Linux allows a process about 65,000 of all kinds
_FAILED = ctypes.c_void_p(-1).value
_mapped: set[int] = set()  # the addresses of the live mappings


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc


@functools.lru_cache(maxsize=64)
def _memory_type(capacity: int) -> Any:
    """Return a type of ctypes array that is marked as private memory. Making one is slow, so sizes are rounded up."""
    return type("PrivateMemory", (ctypes.c_ubyte * capacity,), {"is_private": True})


def is_private(memory: object) -> bool:
    """Return whether this object is the memory behind a view from `private_view`, which no other process shares."""
    return getattr(memory, "is_private", False)


def private_view(descriptor: int, size: int) -> memoryview:
    """Return a writable view of a file's first `size` bytes. Changes reach neither the file nor another view.

    The mapping lasts as long as anything uses the view. Where no mapping can be made, the file is read.
    """
    address = _FAILED
    if len(_mapped) < _MOST_MAPPINGS:
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, 0)
    if address is None or address == _FAILED:
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            file.readinto(content := bytearray(size))
        return memoryview(content)
    _mapped.add(address)
    memory = _memory_type(1 << size.bit_length()).from_address(address)
    weakref.finalize(memory, _unmap, address, size).atexit = False
    return memoryview(memory).cast("B")[:size]


def _unmap(address: int, size: int) -> None:
    _mapped.discard(address)
    _libc().munmap(address, size)
