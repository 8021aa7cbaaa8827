"""Find and measure AMD's GPUs through the files that the amdgpu driver keeps in sysfs."""

import errno
import os
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from taskyard.model.resources import Gpu
from taskyard.worker.host.devices import Card, Device, Links, Reading

_XGMI = 11  # the type of a direct link between two GPUs
_RANK_OF_XGMI, _RANK_OF_ONE_SOCKET, _RANK_OF_ANY = 10, 2, 1


class _Node(NamedTuple):
    """A GPU in the driver's topology."""

    folder: Path
    properties: dict[str, int]


class AmdDriver:
    """The AMD GPUs that this process may open, in the order in which ROCm numbers them. Tests pass another `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._nodes: list[_Node] = []
        if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
            return
        for folder in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda each: int(each.name)):
            properties = _properties(folder)
            render = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
            if properties.get("simd_count") and os.access(render, os.R_OK | os.W_OK):
                self._nodes.append(_Node(folder, properties))

    def count_cards(self) -> int:
        return len(self._nodes)

    def describe(self, index: int) -> Card:
        """Describe the GPU with this index."""
        folder, properties = self._nodes[index]
        minor, serial = properties["drm_render_minor"], properties.get("unique_id", 0)
        device = self._root / f"sys/class/drm/renderD{minor}/device"
        # Many models have no serial number, and the partitions of one GPU may all have the same.
        is_unique = serial and Counter(node.properties.get("unique_id") for node in self._nodes)[serial] == 1
        uuid = f"GPU-{serial:016x}" if is_unique else f"{socket.gethostname()}/renderD{minor}"
        model = _text(device / "product_name") or f"AMD {_text(folder / 'name')}".strip()
        bank_bytes = sum(_properties(bank).get("size_in_bytes", 0) for bank in folder.glob("mem_banks/*"))
        size = bank_bytes or int(_text(device / "mem_info_vram_total") or 0)
        return Card(model, [Device(Gpu(str(index), uuid, size, model), device)])

    def links(self, count: int) -> Links:
        """Rank the connections: a direct link is best, and then a path that stays on one CPU socket."""
        direct, sockets = [], []
        for node in self._nodes:
            links = [_properties(folder) for folder in node.folder.glob("io_links/*")]
            direct.append({link.get("node_to") for link in links if link.get("type") == _XGMI})
            sockets.append({link.get("node_to") for link in links if link.get("type") != _XGMI})

        def rank(one: int, other: int) -> int:
            if int(self._nodes[other].folder.name) in direct[one]:
                return _RANK_OF_XGMI
            return _RANK_OF_ONE_SOCKET if sockets[one] & sockets[other] else _RANK_OF_ANY

        return {one: {other: rank(one, other) for other in range(count) if other != one} for one in range(count)}

    def read(self, handle: Path) -> Reading:
        """Measure a device. Raises OSError if it is gone."""
        handle.stat()
        used, percent = _text(handle / "mem_info_vram_used"), _text(handle / "gpu_busy_percent")
        return Reading(int(used) if used else None, None, min(int(percent), 100) if percent else None)


def _text(path: Path) -> str:
    """Return a file's text. It is empty where a model lacks the file, or while the GPU is suspended or being reset."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENODEV):
            raise
        return ""


def _properties(folder: Path) -> dict[str, int]:
    """Return the numbers in a folder's `properties`. There are none for a GPU that a container may not use."""
    with suppress(OSError):
        lines = map(str.split, (folder / "properties").read_text().splitlines())
        return {words[0]: int(words[1]) for words in lines if len(words) == 2 and words[1].isdecimal()}
    return {}
