"""Find this worker's GPUs with NVML, and measure their memory."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import pynvml

from taskyard.model.errors import BadInput
from taskyard.model.resources import Gpu
from taskyard.model.text import quoted


class Gpus:
    def __init__(self, chosen: list[str] | None, environment: Mapping[str, str], room: str) -> None:
        """`chosen` is from --gpus. Without it an inherited CUDA_VISIBLE_DEVICES decides, and without that NVML."""
        self.problem = ""
        self._handles: dict[str, Any] = {}
        inherited = environment.get("CUDA_VISIBLE_DEVICES") if chosen is None else None
        # NVML counts in the order of the bus, and CUDA does so only when told. Inherited ids keep their own meaning.
        self.order = "PCI_BUS_ID" if inherited is None else environment.get("CUDA_DEVICE_ORDER")
        ids = chosen if inherited is None else _visible(inherited)
        found = [] if ids == [] else self._detect()
        if ids is None:
            self.devices = tuple(found)
            return
        devices: dict[str, Gpu] = {}
        for name in ids:
            named = [gpu for gpu in found if name == gpu.id or gpu.uuid.startswith(name)]  # CUDA takes a UUID's prefix
            real = named[0] if len(named) == 1 else None
            if real is None and found and inherited is None:
                known = ", ".join(gpu.id for gpu in found)
                raise BadInput(f"--gpus: there is no GPU {quoted(name)}. It takes ids, not a count; they are: {known}.")
            # Without NVML, a UUID still names one device everywhere. An index does so only within its room.
            uuid = real.uuid if real else name if name.startswith(("GPU-", "MIG-")) else f"{room}/{name}"
            devices.setdefault(uuid, Gpu(name, uuid, real.mem_bytes if real else 0, real.model if real else ""))
        self.devices = tuple(devices.values())

    def _detect(self) -> list[Gpu]:
        found: list[Gpu] = []
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:  # that one only means that there is no driver
                self.problem = f"NVML: {error}"
            return found
        for index in range(count):
            try:
                found += self._describe(index)
            except pynvml.NVMLError as error:
                self.problem = f"NVML, on GPU {index}: {error}"
        return found

    def _describe(self, index: int) -> Iterator[Gpu]:
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        slices = _slices(device)
        if slices == []:
            self.problem = f"GPU {index} is in MIG mode, and has no slice that this worker may use"
        for handle in [device] if slices is None else slices:
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            try:
                mem_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
                self._handles[uuid] = handle
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:  # as where the GPU shares the host's memory
                    raise
                mem_bytes = 0
            yield Gpu(str(index) if slices is None else uuid, uuid, mem_bytes, pynvml.nvmlDeviceGetName(handle))

    def used_bytes(self) -> dict[str, int]:
        used = {}
        for gpu in self.devices:
            if gpu.uuid in self._handles:
                with suppress(pynvml.NVMLError):
                    used[gpu.uuid] = _used_bytes(self._handles[gpu.uuid])
        return used


def _used_bytes(handle: Any) -> int:
    """The first version of this call counts what the driver reserves, which can be near a gigabyte, as used."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        # Releases of NVML's reference disagree on whether `used` includes `reserved`. This holds either way.
        return max(int(memory.total - memory.free - memory.reserved), 0)
    except pynvml.NVMLError:  # drivers before 510 have only the first
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)


def _slices(device: Any) -> list[Any] | None:
    """None unless the device is in MIG mode."""
    try:
        if pynvml.nvmlDeviceGetMigMode(device)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):  # a device or a driver from before MIG
        return None
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        with suppress(pynvml.NVMLError_NotFound):  # not every index is in use
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
    return slices


def _visible(text: str) -> list[str]:
    """As CUDA reads the variable: up to the first entry that names no device."""
    ids = []
    for name in map(str.strip, text.split(",")):
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
            break
        ids.append(name)
    return ids
