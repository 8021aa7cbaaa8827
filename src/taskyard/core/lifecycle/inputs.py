"""Record what has become of a job's piped input, which decides whether its task may run again."""

from taskyard.core.state.cluster import ClusterState
from taskyard.core.state.job import Job


def note_sent(cluster: ClusterState, job: Job) -> None:
    """Record that the first input has arrived. The server holds it for any attempt, until one reads from it."""
    if not job.config.sent_input:
        job.config.sent_input = True
        job.config.input_read_bytes = 0
        cluster.touch_config(job)


def note_read(cluster: ClusterState, job: Job, count: int) -> None:
    """Record how much the task has read. That input is not kept, so no further attempt may start."""
    if job.config.input_read_bytes is not None and count > job.config.input_read_bytes:
        job.config.input_read_bytes = count
        cluster.touch_config(job)
