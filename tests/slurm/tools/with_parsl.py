"""Parsl must reach no outside host. Read its source for these two again before moving its version.

Without `address`, its executor asks a public web service for this machine's address, and looks up a route to a public
one. Its usage reports are off by default, and `usage_tracking` keeps them so.
"""

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def square(number):
    import os

    return number * number, os.environ["SLURM_JOB_ID"]


if __name__ == "__main__":
    provider = SlurmProvider(launcher=SrunLauncher(), walltime="00:10:00", cores_per_node=1, exclusive=False)
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, strategy_period=1)):
        squares, jobs = zip(*(future.result() for future in list(map(square, range(10)))), strict=True)
        assert [status.state.name for status in provider.status([jobs[0]])] == ["RUNNING"]
    print(sum(squares), "in job", *set(jobs))
