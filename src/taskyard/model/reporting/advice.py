"""Tell the owner of a job that has ended if it asked for far more than it used."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from taskyard.model.api import JobView
from taskyard.model.reporting.use import Use
from taskyard.model.states import State
from taskyard.model.text import plural
from taskyard.model.units import format_duration, format_size

LEAST_SECONDS = 2.0  # a shorter task is mostly start-up, and holds nothing for long
_FAR_LESS = 0.4  # of the request
_FAR_SHORTER = 0.1  # of the time limit
_LEAST_SPARE_BYTES, _LEAST_SPARE_SECONDS = 200 * 2**20, 600
_LOW_GPU_PERCENT = 10
_MARGIN = 1.25  # what the advice adds to a peak


class JobUse(NamedTuple):
    """What the attempts of one job used."""

    use: Use  # of one attempt: means over all their time, and the highest peaks
    most_cpus: float | None  # the highest mean of any attempt
    mean_seconds: float
    longest_seconds: float
    is_whole: bool  # false if the job has so many attempts that only the first were read


def advice(job: JobView, found: JobUse) -> Iterator[str]:
    """Yield a sentence for each resource of which even the job's largest task used only a small part."""
    asks, use = job.asks, found.use
    if asks is None or found.mean_seconds < LEAST_SECONDS:
        return
    used = "used at most" if found.is_whole else "its first tasks used at most"
    if found.most_cpus is not None and asks.cpus >= 2 and found.most_cpus <= _FAR_LESS * asks.cpus:
        enough = max(math.ceil(found.most_cpus - 0.05), 1)
        asked = plural(asks.cpus, "CPU")
        yield f"It asked for {asked} and {used} {found.most_cpus:.1f} on average. Try --cpus {enough}."
    sizes = ("memory", "--mem", asks.mem, use.mem_bytes), ("GPU memory", "--gpu-mem", asks.gpu_mem, use.gpu_mem_bytes)
    for what, option, size, peak in sizes:
        if size and peak and peak <= min(_FAR_LESS * size, size - _LEAST_SPARE_BYTES):
            asked = f"{format_size(size)} of {what}"
            yield f"It asked for {asked} and {used} {format_size(peak)}. Try {option} {_above(peak)}."
    if use.gpu_percent is not None and use.gpu_percent < _LOW_GPU_PERCENT:
        held, they_were = (plural(asks.gpus, "GPU"), "they were") if asks.gpus > 1 else ("a GPU", "it was")
        yield f"It asked for {held}, and {they_were} {use.gpu_percent:.0f}% busy on average. Check that it uses a GPU."
    if job.state is State.SUCCEEDED and (limit := asks.time) and job.spec and job.spec.time:
        longest = found.longest_seconds
        if longest <= min(_FAR_SHORTER * limit, limit - _LEAST_SPARE_SECONDS):
            asked, took = format_duration(limit), format_duration(longest)
            yield f"It asked for {asked} and {used} {took}. With a shorter --time, it can start sooner."


def _above(peak_bytes: int) -> str:
    """Return a round size with a margin above this peak, written as an option takes it."""
    wanted = peak_bytes * _MARGIN
    return f"{math.ceil(wanted / 2**30)}G" if wanted > 900 * 2**20 else f"{math.ceil(wanted / 2**20 / 100) * 100}M"
