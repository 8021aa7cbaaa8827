"""What the whole cluster offers, kept up to date as each worker comes and goes."""

from collections.abc import Sequence

from taskyard.core.state.fair_share import Amounts
from taskyard.model.resources import Offer
from taskyard.model.units import WHOLE


class Totals:
    """Sums over all capacities and GPUs, each counted once however many workers offer it."""

    def __init__(self) -> None:
        self.amounts: Amounts = (0, 0, 0)  # CPUs, memory and GPUs
        self._sizes: dict[str, tuple[int, int]] = {}  # the CPUs and memory that count for each capacity, by name
        self._gpus: set[str] = set()  # the UUIDs that count

    def set_capacity(self, name: str, offers: Sequence[Offer]) -> None:
        """Count a capacity as the largest of these offers, in place of what it counted as before."""
        cpus, mem_bytes, gpus = self.amounts
        old, new = self._sizes.pop(name, (0, 0)), (0, 0)
        if offers:
            new = self._sizes[name] = max(each.cpus for each in offers), max(each.mem_bytes for each in offers)
        self.amounts = cpus + new[0] - old[0], mem_bytes + new[1] - old[1], gpus

    def set_gpu(self, uuid: str, *, is_offered: bool) -> None:
        """Count a GPU, or stop counting it."""
        if is_offered:
            self._gpus.add(uuid)
        else:
            self._gpus.discard(uuid)
        self.amounts = *self.amounts[:2], WHOLE * len(self._gpus)
