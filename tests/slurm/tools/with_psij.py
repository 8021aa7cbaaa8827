import time
from datetime import timedelta
from pathlib import Path

from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig

config = SlurmExecutorConfig(
    work_directory=Path("psij").absolute(), queue_polling_interval=1, initial_queue_polling_delay=1
)
executor = JobExecutor.get_instance("slurm", config=config)


def submit(line, **more):
    attributes = JobAttributes(duration=timedelta(minutes=10), account="lab")
    job = Job(JobSpec("/bin/sh", ["-c", line], name="a name", directory=Path.cwd(), attributes=attributes, **more))
    executor.submit(job)
    return job


resources = ResourceSpecV1(process_count=2, processes_per_node=2, memory=2**30)
good = submit("echo $SLURM_PROCID >> ranks", resources=resources, launcher="srun")
bare = submit("echo $WORD", inherit_environment=False, environment={"WORD": "bare"}, stdout_path=Path("out").absolute())
whole = submit("echo $SLURM_CPUS_ON_NODE > cpus", resources=ResourceSpecV1(exclusive_node_use=True))
bad = submit("exit 3")
assert [(job.wait().state, job.status.exit_code) for job in (good, bare, whole)] == [(JobState.COMPLETED, 0)] * 3
assert sorted(Path("ranks").read_text().split()) == ["0", "1"]
assert (Path("out").read_text(), Path("cpus").read_text()) == ("bare\n", "4\n")
assert (bad.wait().state, bad.status.exit_code) == (JobState.FAILED, 3)

slow = submit("sleep 600")
while slow.status.state != JobState.ACTIVE:
    time.sleep(0.1)
assert slow.native_id in executor.list()
slow.cancel()
assert slow.wait().state == JobState.CANCELED
print(slow.native_id)
