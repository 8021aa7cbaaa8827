"""A log of changed workers, from which indexes catch up."""

from collections import OrderedDict
from collections.abc import Container, Iterator


class ChangeLog:
    """A log of which workers changed, so that a reader's work is in proportion to the changes, not the workers."""

    def __init__(self) -> None:
        self.version = 0  # how many changes there have been
        self._versions: OrderedDict[str, int] = OrderedDict()  # each worker's last change, the latest last

    def note(self, name: str) -> None:
        """Record a change of this worker."""
        self.version += 1
        self._versions[name] = self.version
        self._versions.move_to_end(name)

    def __len__(self) -> int:
        return len(self._versions)

    def keep_only(self, names: Container[str]) -> None:
        """Forget all other workers. A reader that is behind will never hear of those."""
        self._versions = OrderedDict(each for each in self._versions.items() if each[0] in names)

    def latest_first(self) -> Iterator[str]:
        """Yield the names of all workers in the log, the most recently changed first."""
        return reversed(self._versions)

    def since(self, version: int) -> list[str]:
        """Return the names of the workers that changed after this version, the most recent first."""
        names = []
        for name, changed in reversed(self._versions.items()):
            if changed <= version:
                break
            names.append(name)
        return names
