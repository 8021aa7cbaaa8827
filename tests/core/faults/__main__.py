"""`python -m tests.core.faults FIRST [LAST]` runs those seeds on every core. One seed alone shows its traceback."""

import sys
from concurrent.futures import ProcessPoolExecutor

from tests.core.faults.world import World


def failure(seed):
    try:
        World(seed).run()
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    first, *last = map(int, sys.argv[1:])
    if not last:
        print(World(first).run())
        sys.exit()
    seeds = range(first, last[0] + 1)
    with ProcessPoolExecutor() as pool:
        failures = list(filter(None, pool.map(failure, seeds, chunksize=20)))
    print(*failures, f"{len(seeds) - len(failures)} of {len(seeds)} seeds ran clean", sep="\n")
    sys.exit(bool(failures))
