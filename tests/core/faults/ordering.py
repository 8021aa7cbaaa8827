"""Make a short run with few jobs reach the parts of the order that otherwise take a day or a long queue."""

from contextlib import contextmanager
from random import Random
from unittest.mock import patch

from taskyard.core.policy import ageing, lines


@contextmanager
def hastened(seed):
    """In some seeds, let jobs become overdue within seconds, and search every family as if it were crowded."""
    random = Random(f"order {seed}")
    with (
        patch.object(ageing, "OVERDUE_SECONDS", random.choice([ageing.OVERDUE_SECONDS, 1.0, 4.0])),
        patch.object(lines, "FEW_LINES", random.choice([lines.FEW_LINES, 0])),
    ):
        yield
