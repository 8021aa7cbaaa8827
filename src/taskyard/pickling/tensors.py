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
    if not (tensor.numel() and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    import ctypes

    # `Tensor.numpy` would leave the caller's own tensor unable to be resized.
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return rebuild_tensor, (pickle.PickleBuffer(memory), tensor.dtype, tuple(tensor.shape))


def rebuild_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> object:
    """Make a tensor from its data. It is a copy, since a tensor that does not own its memory cannot be resized."""
    import ctypes

    tensor = sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")  # unpickling the dtype has imported it
    ctypes.memmove(tensor.data_ptr(), ctypes.addressof(ctypes.c_ubyte.from_buffer(buffer)), tensor.nbytes)
    return tensor
