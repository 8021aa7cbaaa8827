"""Memory and descriptors of the processes that live through the last part of a soak."""

from pathlib import Path
from statistics import median

_MOST_GROWTH_MIB = 6
_WARM_SECONDS, _WARMING_MIB = 300, 10  # in a shorter run, threads and caches are still filling
_MOST_GROWTH_DESCRIPTORS = 8


class Gauge:
    def __init__(self, name, pid):
        self.name, self._folder, self._samples = name, Path(f"/proc/{pid}"), []

    def sample(self):
        status = dict(line.split(":", 1) for line in (self._folder / "status").read_text().splitlines())
        assert "RssAnon" in status, f"{self.name} has exited by itself"
        self._samples.append((int(status["RssAnon"].split()[0]) / 1024, len(list((self._folder / "fd").iterdir()))))

    def judge(self, seconds):
        """A line for the report, and whether it was flat: the second quarter of the samples against the last.

        The first quarter is for warming up. Descriptors come and go with the work, so what counts is the fewest of
        the last quarter, which ends at rest.
        """
        quarter = -(-len(self._samples) // 4)
        early_mib, early_open = map(median, zip(*self._samples[quarter : 2 * quarter], strict=True))
        mib, descriptors = zip(*self._samples[-quarter:], strict=True)
        line = (
            f"{self.name}: {early_mib:.1f} to {median(mib):.1f} MiB, {early_open:.0f} to {median(descriptors):.0f}"
            f" descriptors, {min(descriptors)} at the least"
        )
        is_flat = median(mib) - early_mib <= _MOST_GROWTH_MIB + _WARMING_MIB * (seconds < _WARM_SECONDS)
        return line, is_flat and min(descriptors) - early_open <= _MOST_GROWTH_DESCRIPTORS
