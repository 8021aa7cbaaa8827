"""Send arrays that lie in a file or in shared memory so that a write to one is never silently lost."""

import ctypes
import mmap
import os
import pickle
import sys
from typing import Any

from taskyard.pickling.basics import Rebuilt
from taskyard.pickling.mappings import is_private


def as_inherited(value: Any) -> object:
    """Return what to pickle for a value that the workers of a process pool would inherit, such as a global.

    They would share the memory of a mapped array. A runner maps the same file, and where there is no file that it can
    open, its copy is read-only.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap):
        return value
    if not value.flags.writeable:
        return Rebuilt(_read_only, value)
    whole = _whole_of(value, numpy)
    if isinstance(whole, numpy.memmap):
        if whole.base is None or whole.mode == "c":  # a copy, or a mapping whose writes are private
            return value
        if whole.filename and os.path.exists(whole.filename) and (reduction := reduce_writable_memmap(value)):
            return Rebuilt(reduction[0], *reduction[1])
    memory = whole.base.obj if isinstance(whole.base, memoryview) else whole.base
    is_shared = isinstance(memory, mmap.mmap | ctypes.Array) and not is_private(memory)
    return Rebuilt(_read_only, value) if is_shared else value


def reduce_read_only(value: Any) -> tuple[Any, ...] | None:
    """Reduce a read-only array so that its copy is writable, as with a process pool. Return None for other values.

    Pickle protocol 5 would keep the flag.
    """
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None) or value.flags.writeable:
        return None
    twin = value.view()
    try:
        twin.flags.writeable = True  # it is only read
    except ValueError:  # its memory is that of a `bytes`, for example
        twin = value.copy(order="K")
    reduction: tuple[Any, ...] = twin.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return reduction


def _whole_of(array: Any, numpy: Any) -> Any:
    """Return the array of which this one is a view, or else this one."""
    while isinstance(array.base, numpy.ndarray):
        array = array.base
    return array


def _read_only(array: Any) -> object:
    view = array.view()
    view.flags.writeable = False
    return view


def reduce_writable_memmap(value: Any) -> tuple[Any, ...] | None:
    """Reduce a writable `numpy.memmap`, or a view of one, so that the runner maps the same file.

    Return None for any other value.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap) or not (value.flags.writeable and value.size):
        return None
    whole = _whole_of(value, numpy)
    if not isinstance(whole, numpy.memmap) or whole.base is None or whole.mode not in ("r+", "w+"):
        return None
    if whole.filename is None:
        raise ValueError("a writable numpy.memmap of a file with no name cannot be shared. Give the file a name.")
    start = value.ctypes.data - whole.ctypes.data
    file = os.fspath(whole.filename), os.stat(whole.filename).st_ino, whole.offset, whole.nbytes
    return _open_view, (*file, type(value), (value.shape, value.dtype, start, value.strides))


def _open_view(path: str, inode: int, offset: int, size: int, kind: type, view: tuple[Any, ...]) -> object:
    """Map the same part of the file in a runner. Refuse if the path leads to another file there."""
    import numpy

    if not os.path.exists(path) or os.stat(path).st_ino != inode:
        raise FileNotFoundError(
            f"this worker does not see the file {path} of a writable numpy.memmap, so writes to it would be lost. "
            'Keep the file where every worker sees it, or open it with mode="r".'
        )
    whole = numpy.memmap(path, numpy.uint8, "r+", offset, (size,))
    shape, dtype, start, strides = view
    array = numpy.ndarray(shape, dtype, whole, start, strides)
    if kind is numpy.ndarray:
        return array
    mapped = array.view(numpy.memmap)
    vars(mapped).update(vars(whole))  # its file name and mode, and the mapping that `flush` needs
    return mapped
