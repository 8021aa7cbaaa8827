"""Pickle PyTorch's tensors with their data as a buffer, which can stay out of band.

PyTorch's own way copies the data several times, through a file in memory.
"""

import pickle
import sys
from typing import Any


def reduce_tensor(tensor: Any) -> tuple[Any, ...] | None:
    """Reduce an ordinary dense tensor on the CPU. Return None for any other value, which is pickled as usual."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or vars(tensor) or tensor.requires_grad:
        return None
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    if not (tensor.numel() and _is_dense(tensor)) or tensor.is_conj() or tensor.is_neg():
        return None
    import ctypes

    # `Tensor.numpy` would leave the caller's own tensor unable to be resized.
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return rebuild_tensor, (pickle.PickleBuffer(memory), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _is_dense(tensor: Any) -> bool:
    """Return whether a tensor fills one block of memory, in any order of dimensions, as a transposed one does."""
    if tensor.is_contiguous():
        return True
    strides = tensor.stride()
    return bool(tensor.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True)).is_contiguous())


def rebuild_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> object:
    """Make a tensor from its data. It is a copy, since a tensor that does not own its memory cannot be resized."""
    import ctypes

    torch = sys.modules["torch"]  # unpickling the dtype has imported it
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), ctypes.addressof(ctypes.c_ubyte.from_buffer(buffer)), tensor.nbytes)
    return tensor
