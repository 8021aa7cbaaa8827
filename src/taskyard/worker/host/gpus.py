"""Choose the GPUs that this worker offers, watch their health, and tell each task which ones are its own."""

import ctypes
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from taskyard.model.errors import BadInput
from taskyard.model.resources import FoundGpus, Gpu
from taskyard.model.text import quoted
from taskyard.worker.host import probes
from taskyard.worker.host.amd import AmdDriver
from taskyard.worker.host.devices import Card, Driver, Links, Reading
from taskyard.worker.host.probes import Probe

_BUS_ORDER = "PCI_BUS_ID"
OTHER_VENDORS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_MEASURE_SECONDS = 0.2  # the longest that a measurement holds up the agent
_SEARCH_AGAIN_SECONDS = 2.0


class _Nvidia:
    """NVIDIA's driver. Its bindings take two megabytes, so they are imported only on a machine that has its library."""

    _nvml: Driver

    def count_cards(self) -> int:
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return 0
        from taskyard.worker.host import nvml

        self._nvml = nvml
        return nvml.count_cards()

    def describe(self, index: int) -> Card:
        return self._nvml.describe(index)

    def links(self, count: int) -> Links:
        return self._nvml.links(count)

    def read(self, handle: object) -> Reading:
        return self._nvml.read(handle)


class Gpus:
    """Finds and measures this worker's GPUs, NVIDIA's or else AMD's, without ever waiting long for the driver."""

    def __init__(
        self, chosen: list[str] | None, environment: Mapping[str, str], capacity: str, root: Path = Path("/")
    ) -> None:
        """Offer the ids of --gpus (`chosen`), or else those that the environment leaves visible, or else all.

        `capacity` names the resources that this worker shares with others on its machine. Tests pass another `root`.
        """
        amd = AmdDriver(root)
        # Many CPUs have an AMD GPU built in, which is not what a machine with NVIDIA's is meant to offer.
        self._is_amd = amd.count_cards() > 0 and not (root / "dev/nvidiactl").exists()
        self._driver: Driver = amd if self._is_amd else _Nvidia()
        self._driver_name = "amdgpu" if self._is_amd else "NVML"
        inherited = _visible_to_rocm(environment) if self._is_amd else environment.get("CUDA_VISIBLE_DEVICES")
        inherited = inherited if chosen is None else None
        self._ids = chosen if inherited is None else _visible(inherited)  # the ids to offer; None for all
        self._is_inherited, self._capacity = inherited is not None, capacity
        # NVML counts in the order of the bus, and CUDA does so only when told. Inherited ids keep their own meaning.
        self._order = environment.get("CUDA_DEVICE_ORDER") if self._is_inherited and not self._is_amd else _BUS_ORDER
        # The worker's own limits on other vendors' devices, which its tasks get too.
        self._limits = {name: environment[name] for name in OTHER_VENDORS if name in environment}
        self._count = Probe(self._driver.count_cards)  # asks how many physical GPUs there are
        self._cards: dict[int, Probe[Card]] = {}  # each describes one of them, by index
        self._readings: dict[str, Probe[Reading]] = {}  # each measures one offered device, by UUID
        self._links: Probe[Links] = Probe(lambda: self._driver.links(len(self._cards)))  # asks how they are connected
        self._search_at: float | None = None  # when to ask again for what has not answered
        self.found = FoundGpus()  # the devices to offer, and any problem in finding them
        self.refusal = ""  # why none of the given ids is offered, if they are wrong or ambiguous

    def search(self, seconds: float) -> None:
        """Look for the GPUs that are not known yet, and update `found`. Waits for NVML for `seconds` at most."""
        if self._ids == []:
            return
        deadline = time.monotonic() + seconds
        if self._count.value is None:
            probes.run([self._count], deadline)
        for index in range(len(self._cards), self._count.value or 0):
            self._cards[index] = Probe(partial(self._driver.describe, index))
        probes.run([probe for probe in self._cards.values() if probe.value is None], deadline)

        # A thread can finish at any moment, so each answer is read once.
        is_starting, is_counted = self._count.is_running, self._count.value == len(self._cards)
        cards = {index: probe.value for index, probe in self._cards.items()}
        # Where NVML fails, ids that were given are offered unchecked, and must keep their identity from then on.
        is_unchecked = self._count.value is None and not is_starting and self._ids is not None
        is_final = is_unchecked or (is_counted and all(cards.values()))
        if is_final and len(cards) > 2 and self._links.value is None:  # with fewer, there is no choice of sets
            probes.run([self._links], deadline)
        is_linking = self._links.is_running
        self._search_at = None if is_final and not is_linking else time.monotonic() + _SEARCH_AGAIN_SECONDS
        problems = [] if is_counted else [f"{self._driver_name}: {self._count.fault or 'it has not answered yet'}"]
        for index, card in cards.items():
            if card is None:
                problems.append(
                    f"{self._driver_name}, on GPU {index}: {self._cards[index].fault or 'it has not answered yet'}"
                )
            elif not card.devices:
                problems.append(f"GPU {index} is in MIG mode, and has no slice that this worker may use")
        try:
            gpus = self._choose([card for card in cards.values() if card], is_final)
        except BadInput as error:
            gpus, self.refusal = (), str(error)
            problems.append(f"it offers no GPU, because {error}")
        self.found = FoundGpus(self._with_links(gpus), "; ".join(problems))

    def _with_links(self, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        """Add to each whole GPU how well it is connected to the others, if the driver has said."""
        if not (ranks := self._links.value):
            return gpus
        cards = {index: probe.value.devices for index, probe in self._cards.items() if probe.value}
        uuids = {index: each.gpu.uuid for index, devices in cards.items() for each in devices if not each.gpu.is_slice}
        links = {
            uuid: tuple((uuids[other], rank) for other, rank in ranks[index].items() if other in uuids)
            for index, uuid in uuids.items()
        }
        return tuple(replace(gpu, links=links.get(gpu.uuid, ())) for gpu in gpus)

    def _choose(self, cards: list[Card], is_final: bool) -> tuple[Gpu, ...]:
        """Pick the devices to offer. An id that is not among them is left out while more may yet be found."""
        known = [device for card in cards for device in card.devices]
        if self._ids is not None:
            self._settle_order(self._ids, {card.model for card in cards})
        chosen: dict[str, Gpu] = {}
        for name in [device.gpu.id for device in known] if self._ids is None else self._ids:
            named = [each for each in known if _is_named(each.gpu, name)]
            if len(named) == 1:
                gpu, handle = named[0]
                chosen.setdefault(gpu.uuid, Gpu(name, gpu.uuid, gpu.mem_bytes, gpu.model))
                self._readings.setdefault(gpu.uuid, Probe(partial(self._driver.read, handle)))
            elif is_final and known and not self._is_inherited:
                ids = ", ".join(each.gpu.id for each in known)
                raise BadInput(f"--gpus: there is no GPU {quoted(name)}. It takes ids, not a count; they are: {ids}.")
            elif is_final:
                # Without NVML, a UUID still names one device everywhere. An index is tied to this capacity.
                uuid = name if name.startswith(("GPU-", "MIG-")) else f"{self._capacity}/{name}"
                chosen.setdefault(uuid, Gpu(name, uuid))
        return tuple(chosen.values())

    def _settle_order(self, ids: list[str], models: set[str]) -> None:
        """Make sure that inherited indexes name the same devices for CUDA and for NVML, or refuse them.

        By default CUDA puts the fastest GPU first, and keeps the order of the bus only among equal ones.
        """
        indexes = {int(name) for name in ids if name.isdecimal()}
        if self._order == _BUS_ORDER or len(models) < 2 or not indexes:
            return
        if not indexes.issuperset(self._cards):
            raise BadInput(
                f"CUDA_VISIBLE_DEVICES={','.join(ids)} is ambiguous on a machine with GPUs of several models, which"
                f" CUDA and nvidia-smi number differently. Set CUDA_DEVICE_ORDER={_BUS_ORDER} if you mean the numbers"
                " of nvidia-smi, or give UUIDs."
            )
        self._order = _BUS_ORDER  # they name every GPU, in either order

    def measure(self) -> dict[str, Probe[Reading]]:
        """Take a reading of each offered device, by UUID. One that is slow to answer keeps its last reading."""
        if self._search_at is not None and time.monotonic() >= self._search_at:
            self.search(_MEASURE_SECONDS)
        readings = {gpu.uuid: self._readings[gpu.uuid] for gpu in self.found.gpus if gpu.uuid in self._readings}
        probes.run(readings.values(), time.monotonic() + _MEASURE_SECONDS)
        return readings

    def readings(self) -> dict[str, Reading]:
        """Measure now, and return the reading of each offered device that answers, by id."""
        found = self.measure()
        probed = ((gpu.id, found[gpu.uuid]) for gpu in self.found.gpus if gpu.uuid in found)
        return {name: probe.value for name, probe in probed if probe.value and not probe.fault}

    def any_is_lost(self, ids: tuple[str, ...]) -> bool:
        """Measure now, and say whether any of these devices is to be withdrawn."""
        readings = self.measure()
        return any(gpu.id in ids and gpu.uuid in readings and readings[gpu.uuid].fault for gpu in self.found.gpus)

    def variables(self, ids: tuple[str, ...]) -> dict[bytes, bytes]:
        """Return the environment variables that show a task these devices, and hide the other managed ones.

        An empty CUDA_VISIBLE_DEVICES hides the GPUs of other vendors too, so it is set only where there is something
        to hide. Devices that Taskyard does not manage are limited only as they are for the worker itself.
        """
        if self._is_amd:  # HIP's own variables would be read as places in this list, so they stay unset
            return {b"ROCR_VISIBLE_DEVICES": ",".join(ids).encode()}
        variables = dict(self._limits)
        if self._ids is not None or self._cards or self._count.is_running:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
        if ids and self._order:
            variables["CUDA_DEVICE_ORDER"] = self._order
        return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _is_named(gpu: Gpu, name: str) -> bool:
    """Return whether `name` is this device's index or, as CUDA also allows, the start of its UUID."""
    return name == gpu.id or (not name.isdecimal() and gpu.uuid.startswith(name))


def _visible_to_rocm(environment: Mapping[str, str]) -> str | None:
    """Return the AMD GPUs that this environment leaves visible, in ROCR_VISIBLE_DEVICES's terms, or None for all."""
    runtime, hip = environment.get("ROCR_VISIBLE_DEVICES"), environment.get("HIP_VISIBLE_DEVICES")
    if runtime is None:
        return environment.get("CUDA_VISIBLE_DEVICES") if hip is None else hip
    if hip is None or hip == runtime:  # some schedulers set both alike
        return runtime
    listed = dict(enumerate(_visible(runtime)))
    return ",".join(listed[int(at)] for at in _visible(hip) if at.isdecimal() and int(at) in listed)


def _visible(text: str) -> list[str]:
    """Parse CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no device."""
    ids = []
    for name in map(str.strip, text.split(",")):
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
            break
        ids.append(name)
    return ids
