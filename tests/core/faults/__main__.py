"""`python -m tests.core.faults FIRST [LAST]` runs those seeds on every core. One seed alone shows its traceback.

Every fifth seed has a pool.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

from tests.core.faults.elastic import world_of


def failure(seed):
    try:
        world_of(seed).run()
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    first, *last = map(int, sys.argv[1:])
    if not last:
        print(world_of(first).run())
        sys.exit()
    seeds = range(first, last[0] + 1)
    with ProcessPoolExecutor() as pool:
        failures = list(filter(None, pool.map(failure, seeds, chunksize=20)))
    print(*failures, f"{len(seeds) - len(failures)} of {len(seeds)} seeds ran clean", sep="\n")
    sys.exit(bool(failures))
