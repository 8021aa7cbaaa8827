import os
import time
from pathlib import Path

import submitit


def describe(number):
    job = submitit.JobEnvironment()
    return number * number, job.job_id, job.num_tasks, job.hostnames


def fail():
    raise ValueError("on purpose")


def linger():
    Path("lingering").write_text(str(os.getpid()))
    time.sleep(600)


class Counter:
    """Counts until it is warned of its time limit, and ends once it has been brought back."""

    def __init__(self):
        self.count = 0

    def __call__(self):
        if self.count:
            return self.count, os.environ["SLURM_RESTART_COUNT"]
        while True:
            self.count += 1
            time.sleep(0.1)

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self)


def executor(**parameters):
    made = submitit.AutoExecutor(folder="logs/%j")
    assert made.cluster == "slurm"
    made.update_parameters(**{"timeout_min": 10, "mem_gb": 1} | parameters)
    return made


def until_state(job, state):
    while job.get_info(mode="force").get("State") != state:
        time.sleep(0.2)


counter = executor(timeout_min=1, slurm_signal_delay_s=45).submit(Counter())
single = executor(cpus_per_task=2, name="one").submit(describe, 7)
array = executor(slurm_array_parallelism=2).map_array(describe, range(4))
failing, cancelled = executor().submit(fail), executor().submit(linger)

assert single.result() == (49, single.job_id, 1, ["box"])
assert [job.result()[:2] for job in array] == [(n * n, f"{array[0].job_id[:-2]}_{n}") for n in range(4)]
assert "ValueError: on purpose" in str(failing.exception())
assert "on purpose" in failing.stderr()
while not (Path("lingering").exists() and Path("lingering").read_text()):
    time.sleep(0.1)
cancelled.cancel()
for job, state in ((single, "COMPLETED"), (array[3], "COMPLETED"), (failing, "FAILED"), (cancelled, "CANCELLED")):
    until_state(job, state)
assert not Path("/proc", Path("lingering").read_text()).exists()
count, restarts = counter.result()
assert count > 0 and restarts == "1"
until_state(counter, "COMPLETED")
print(counter.job_id)
