"""Choose the best-connected GPUs for a task that needs several."""

from collections.abc import Sequence
from functools import lru_cache

from taskyard.model.resources import Gpu

_MOST_CANDIDATES = 64


def best_connected(candidates: Sequence[Gpu], count: int) -> list[str]:
    """Return the UUIDs of `count` of the candidates, which come in the order in which they are preferred otherwise.

    The best set has the fastest slowest link, since that sets the pace of a collective operation, and then the fastest
    links in all.
    """
    if count >= _MOST_CANDIDATES:
        return [gpu.uuid for gpu in candidates[:count]]
    return [candidates[at].uuid for at in _best(tuple(candidates[:_MOST_CANDIDATES]), count)]


@lru_cache(maxsize=256)
def _best(gpus: tuple[Gpu, ...], count: int) -> list[int]:
    """Grow a set from each GPU in turn, always by the one that is best connected to it, and return the best set."""
    ranks = [[links.get(other.uuid, 0) for other in gpus] for links in (dict(gpu.links) for gpu in gpus)]
    sets = []
    for seed in range(len(gpus)):
        members, slowest, total = [seed], [], 0
        # For each GPU outside the set: its slowest link to the set, and the sum of its links.
        outside = {at: (rank, rank) for at, rank in enumerate(ranks[seed]) if at != seed}
        while len(members) < count:
            members.append(added := max(outside, key=outside.__getitem__))
            worst, gain = outside.pop(added)
            slowest.append(worst)
            total += gain
            outside = {at: (min(low, ranks[added][at]), sum_ + ranks[added][at]) for at, (low, sum_) in outside.items()}
        sets.append((-min(slowest), -total, sorted(members)))
    return min(sets)[2]
