import os
import subprocess
import time

import dask.array
from dask.distributed import Client
from dask_jobqueue import SLURMCluster


def queued():
    return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()


with (
    SLURMCluster(
        cores=1,
        memory="1GB",
        walltime="00:10:00",
        queue="default",
        account="lab",
        log_directory="logs",
        nanny=False,
        scheduler_options={"host": "127.0.0.1", "dashboard_address": None},
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
    ) as cluster,
    Client(cluster) as client,
):
    cluster.scale(2)
    client.wait_for_workers(2)
    assert sorted(client.run(lambda: os.environ["SLURM_JOB_ID"]).values()) == sorted(queued()) == ["1", "2"]
    print(dask.array.arange(100_000, chunks=10_000).sum().compute())
    cluster.scale(0)
    while queued():
        time.sleep(0.2)
    assert not client.nthreads()
