"""The two forms of a feature's result: its growth with the input, and its overhead over a plain operation."""

from collections.abc import Callable
from functools import partial

from benchmarks.measuring import COMMAND_REPEATS, Plan, Result, medians, ms

_GROWTH_TARGET = 15


def two_sizes(plan: Plan, usual: int) -> tuple[int, int]:
    """Return the usual size of an input at the plan's scale, and ten times that."""
    return plan.size(usual), 10 * plan.size(usual)


def growth(plan: Plan, work: str, sizes: tuple[int, int], sample: Callable[[int], float]) -> Result:
    """Compare the seconds that `sample` returns for the two sizes. `work` has `{}` in place of the size."""
    small, large = medians(plan.repeats, *(partial(sample, size) for size in sizes))
    work = f"{work.format(f'{sizes[1]:,}')}: time over {sizes[0]:,}"
    return Result(work, large / small, "at most", _GROWTH_TARGET, "x", f"{ms(large)} and {ms(small)}")


def overhead(
    plan: Plan,
    work: str,
    target: float,
    feature: Callable[[], float],
    plain: Callable[[], float],
    *,
    short: bool = True,
) -> Result:
    """Compare the seconds of a feature with those of a plain operation. Short samples are repeated more often."""
    repeats = plan.size(COMMAND_REPEATS) * plan.repeats if short else plan.repeats
    ours, theirs = medians(repeats, feature, plain)
    return Result(work, ours / theirs, "at most", target, "x", f"{ms(ours)} and {ms(theirs)}")
