"""Send an array that lies in a writable `numpy.memmap` as a reference to its file, so that writes to it arrive."""

import os
import sys
from typing import Any


def reduce_writable_memmap(value: Any) -> tuple[Any, ...] | None:
    """None unless the value is such an array, or a view of one."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap) or not (value.flags.writeable and value.size):
        return None
    whole = value
    while isinstance(base := getattr(whole, "base", None), numpy.ndarray):
        whole = base
    if not isinstance(whole, numpy.memmap) or whole.base is None or whole.mode not in ("r+", "w+"):
        return None
    if whole.filename is None:
        raise ValueError("a writable numpy.memmap of a file with no name cannot be shared. Give the file a name.")
    start = value.ctypes.data - whole.ctypes.data
    file = os.fspath(whole.filename), os.stat(whole.filename).st_ino, whole.offset, whole.nbytes
    return _open_view, (*file, type(value), (value.shape, value.dtype, start, value.strides))


def _open_view(path: str, inode: int, offset: int, size: int, kind: type, view: tuple[Any, ...]) -> object:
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
