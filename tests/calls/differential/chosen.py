"""The executor that the scripts in this folder use. The test chooses it with the variable POOL."""

import multiprocessing
import os

multiprocessing.set_start_method("fork", force=True)  # the default before Python 3.14, which the scripts rely on

if os.environ["POOL"] == "taskyard":
    from taskyard import Executor as Pool
else:
    from concurrent.futures import ProcessPoolExecutor as Pool

__all__ = ["Pool", "call"]


def call(function, *arguments, **options):
    """Run one call on an executor of its own."""
    with Pool(1, **options) as pool:
        return pool.submit(function, *arguments).result()
