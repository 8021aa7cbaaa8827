"""`python -m tests.core.faults FIRST [LAST]` runs those seeds on every core. One seed alone shows its traceback.

With `--plant FAULT`, one of the fixes that `planted.py` lists is taken out first. Every fifth seed has a pool.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

from tests.core.faults.elastic import world_of
from tests.core.faults.planted import FAULTS, planted


def run(seed, fault=None):
    with planted(fault) if fault else nullcontext():
        return world_of(seed).run()


def failure(seed, fault=None):
    try:
        run(seed, fault)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--plant", choices=FAULTS)
    arguments = parser.parse_args()
    if arguments.last is None:
        print(run(arguments.first, arguments.plant))
        sys.exit()
    seeds = range(arguments.first, arguments.last + 1)
    with ProcessPoolExecutor() as pool:
        failures = list(filter(None, pool.map(partial(failure, fault=arguments.plant), seeds, chunksize=20)))
    print(*failures, f"{len(seeds) - len(failures)} of {len(seeds)} seeds ran clean", sep="\n")
    sys.exit(bool(failures))
