"""Submit jobs until the power is cut, and print each acknowledgement and each success at once. Usage: load.py ROUND"""

import itertools
import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import work

import taskyard

_MOST_UNFINISHED = 9
_CPUS = 0.5

client = taskyard.Client(start=False)
printing = threading.Lock()


def tell(**event):
    """Each event also goes to a file that is never synced, which shows afterwards what the cut has lost."""
    with printing:
        with open(f"unsynced-{sys.argv[1]}", "a") as file:
            print(json.dumps(event), file=file)
        print(json.dumps(event), flush=True)


def submit(name):
    """Return the job's id once the server has acknowledged it."""
    kind = work.kind_of(name)
    if kind == "command":
        return client.submit(shell=work.script(name, 0), name=name, cpus=_CPUS).id
    if kind == "array":
        indexes = range(work.TASKS[kind])
        return client.submit(shell=work.script(name, "{index}"), array=indexes, name=name, cpus=_CPUS).id
    executor = taskyard.Executor(client=client, detach=True, name=name, cpus=_CPUS)
    for index in range(work.TASKS[kind]):
        executor.submit(bytes.upper, work.argument(name, index))
    (job,) = executor.jobs
    executor.shutdown(wait=False)
    return job


def run_job(name, unfinished):
    try:
        tell(acknowledged=(job := submit(name)), name=name)
        state = client.job(job).wait()
        assert state == "succeeded", f"job {job} is {state}"
        tell(succeeded=job, ended_at=client.show(job).ended_at)
        unfinished.release()
    except Exception:
        traceback.print_exc()
        os._exit(1)


def main():
    unfinished = threading.Semaphore(_MOST_UNFINISHED)
    with ThreadPoolExecutor(_MOST_UNFINISHED) as threads:
        for number in itertools.count():
            unfinished.acquire()
            threads.submit(run_job, work.name_of(sys.argv[1], number), unfinished)


if __name__ == "__main__":
    main()
