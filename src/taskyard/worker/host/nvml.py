"""Ask NVIDIA's management library about the GPUs. Any of these calls can block, so they are made through probes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import pynvml

from taskyard.model.resources import Gpu
from taskyard.worker.host.devices import Card, Device, Links, Reading

T = TypeVar("T")
# These say that a device or its driver lacks a feature, and not that anything is wrong with it.
_NOT_AVAILABLE = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_RANK_OF_AN_NVLINK = 10  # above any path over PCIe


def count_cards() -> int:
    """Start NVML and count the GPUs."""
    pynvml.nvmlInit()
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
    return Reading(_used_bytes(handle), _has_processes(handle), _percent(handle))


def links(count: int) -> Links:
    """Rank the connection between each two GPUs, by their NVLinks and then by how near they are on the bus."""
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
    addresses = [_bus_address(_or_none(pynvml.nvmlDeviceGetPciInfo, card)) for card in cards]
    ranks: Links = {index: {} for index in range(count)}
    for one, card in enumerate(cards):
        ports = range(pynvml.NVML_NVLINK_MAX_LINKS)
        active = [port for port in ports if _or_none(pynvml.nvmlDeviceGetNvLinkState, card, port)]
        peers = [_bus_address(_or_none(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, card, port)) for port in active]
        for other in range(one):
            status = _or_none(pynvml.nvmlDeviceGetP2PStatus, card, cards[other], pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            direct = peers.count(addresses[other]) if addresses[other] else 0
            nvlinks = max(direct, status == pynvml.NVML_P2P_STATUS_OK)  # behind a switch, none is direct
            level = _or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, card, cards[other])
            nearness = 0 if level is None else 1 + (pynvml.NVML_TOPOLOGY_SYSTEM - level) // 10
            if rank := nvlinks * _RANK_OF_AN_NVLINK + nearness:
                ranks[one][other] = ranks[other][one] = rank
    return ranks


def _bus_address(info: Any) -> tuple[int, int, int] | None:
    return None if info is None else (info.domain, info.bus, info.device)


def _or_none(call: Callable[..., T], *arguments: Any) -> T | None:
    """Make an NVML call whose answer Taskyard can do without, and return None if it fails in any way."""
    with suppress(pynvml.NVMLError):
        return call(*arguments)
    return None


def _percent(handle: Any) -> float | None:
    """Return how busy a device is, or None if NVML cannot tell, as for a MIG slice."""
    rates = _or_none(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return None if rates is None else min(rates.gpu, 100)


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
