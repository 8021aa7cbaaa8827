"""The private parts of numpy's global random generator. This module does not import numpy."""

import sys

# The module and the name of the generator behind `numpy.random.rand`.
GLOBAL_GENERATOR = "numpy.random.mtrand", "_rand"


def was_seeded() -> bool:
    """Return whether this process has called `numpy.random.seed` with a seed."""
    module = sys.modules.get(GLOBAL_GENERATOR[0])
    return module is not None and module._rand._bit_generator._seed_seq is None
