"""Ask NVIDIA's management library about the GPUs. Any of these calls can block, so they are made through probes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import pynvml

from taskyard.model.resources import Gpu

T = TypeVar("T")
# These say that a device or its driver lacks a feature, and not that anything is wrong with it.
_NOT_AVAILABLE = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class Device(NamedTuple):
    """Something that a task can be given: a whole GPU, or a MIG slice of one."""

    gpu: Gpu
    handle: Any  # NVML's, for `read`


class Card(NamedTuple):
    """One physical GPU."""

    model: str
    devices: list[Device]  # itself or, in MIG mode, its slices


class Reading(NamedTuple):
    """How a device is being used. None stands for what NVML cannot tell."""

    used_bytes: int | None
    has_processes: bool | None  # whether any program is computing on it


def count_cards() -> int:
    """Start NVML and count the GPUs. A machine without the library has none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return 0
    return int(pynvml.nvmlDeviceGetCount())


def describe(index: int) -> Card:
    """Describe the GPU with this index, which counts in the order of the PCI bus."""
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    mig_mode = _if_available(pynvml.nvmlDeviceGetMigMode, card)
    is_sliced = mig_mode is not None and mig_mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    devices = []
    for handle in _slices(card) if is_sliced else [card]:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        memory = _if_available(pynvml.nvmlDeviceGetMemoryInfo, handle)  # None where it shares the host's memory
        gpu = Gpu(uuid if is_sliced else str(index), uuid, memory.total if memory else 0, _model(handle))
        devices.append(Device(gpu, handle))
    return Card(_model(card), devices)


def read(handle: Any) -> Reading:
    """Measure a device. Raises NVMLError if it is lost, which the driver often reports as an unknown error."""
    pynvml.nvmlDeviceGetUUID(handle)  # some devices support neither of the other calls
    return Reading(_used_bytes(handle), _has_processes(handle))


def _if_available(call: Callable[[Any], T], handle: Any) -> T | None:
    """Make an NVML call, and return None if the device or its driver does not support it."""
    try:
        return call(handle)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_AVAILABLE:
            raise
    return None


def _model(handle: Any) -> str:
    """Return a device's product name."""
    try:
        return str(pynvml.nvmlDeviceGetName(handle))
    except UnicodeDecodeError as error:  # pynvml decodes strictly, and some drivers return arbitrary bytes
        return error.object.decode(errors="replace")


def _slices(card: Any) -> list[Any]:
    """Return the handles of a GPU's MIG slices."""
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError_NotFound):  # not every index is in use
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return slices


def _used_bytes(handle: Any) -> int | None:
    """Return the memory that programs use on a device, or None if NVML cannot tell.

    The first version of NVML's call counts what the driver reserves, which can be near a gigabyte, as used.
    """
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:  # drivers before 510 have only the first, and a lost device fails that too
        memory = _if_available(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return int(memory.used) if memory else None
    # Releases of NVML's reference disagree on whether `used` includes `reserved`. This holds either way.
    return max(int(memory.total - memory.free - memory.reserved), 0)


def _has_processes(handle: Any) -> bool | None:
    """Return whether any program is computing on a device, or None if NVML cannot tell."""
    try:
        processes = _if_available(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    except pynvml.NVMLError_InsufficientSize:  # processes started while they were being listed
        return True
    except pynvml.NVMLError_NoPermission:
        return None
    return None if processes is None else bool(processes)
