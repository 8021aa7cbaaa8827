"""Sum up what the ended attempts of a job have used."""

from taskyard.model.reporting.advice import JobUse
from taskyard.model.reporting.use import Use
from taskyard.store.database import Connection

_MOST_ATTEMPTS = 20_000
# An attempt that failed has usually stopped before it needed what it asked for.
_SUMS = f"""
SELECT count(*), sum(seconds), max(seconds), sum(cpu_seconds), sum(CASE WHEN cpu_seconds >= 0 THEN seconds END),
    max(cpu_seconds / seconds), max(peak_mem_bytes), sum(gpu_percent * seconds),
    sum(CASE WHEN gpu_percent >= 0 THEN seconds END), max(peak_gpu_mem_bytes)
FROM (
    SELECT ended_at - started_at AS seconds, cpu_seconds, peak_mem_bytes, gpu_percent, peak_gpu_mem_bytes FROM attempts
    WHERE job = ? AND ended_at > started_at
        AND (cause = 'exited' AND exit_code = 0 OR cause IN ('time-limit', 'cancelled'))
    LIMIT {_MOST_ATTEMPTS}
) AS counted
"""


def job_use(db: Connection, job: int) -> JobUse | None:
    """Return what the job's attempts used, leaving out those that failed. Return None if there are no others."""
    row = db.execute(_SUMS, (job,)).fetchone()
    count, seconds, longest, cpu_seconds, cpu_period, most_cpus, peak, gpu_sum, gpu_period, gpu_peak = row
    if not count:
        return None
    cpus = round(cpu_seconds / cpu_period, 3) if cpu_period else None
    use = Use(cpus, peak, round(gpu_sum / gpu_period, 1) if gpu_period else None, gpu_peak)
    return JobUse(use, most_cpus, seconds / count, longest, is_whole=count < _MOST_ATTEMPTS)
