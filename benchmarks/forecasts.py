"""Forecasts: how quickly `why` answers behind a huge queue, and what watching them costs the commands."""

import json
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from benchmarks.measuring import Plan, Result, expect, medians, ms, until
from benchmarks.pages import store_of
from benchmarks.servers import Server, running
from taskyard.model.command.spec import JobSpec
from taskyard.model.records import Counters, JobChange
from taskyard.model.states import State
from taskyard.model.task_status import Queued
from taskyard.server.api.submitting import prepare
from taskyard.store import saving

_WATCH_SECONDS = 0.5  # between the watcher's questions
_LONG_JOB = JobSpec(command=["sleep", "3600"], cwd="/", time="1h", cpus=0.01, queue="narrow")


def store_waiting(server: Server, specs: Iterable[JobSpec]) -> None:
    """Restart a new server with these jobs waiting, which is far quicker than submitting them."""
    user, batch, prepared_spec = server.client.workers()[0].user, saving.Batch(), None
    for job, spec in enumerate(specs, 1):
        if spec is not prepared_spec:
            model, prepared_spec = prepare(spec, user, None), spec
            model.config.by_admin = True  # as for any job of the server's owner
            (asked,) = model.config.task_configs
            model.config.task_configs = [replace(asked, request=replace(asked.request, user=model.config.user))]
        batch.new_jobs.append(replace(model.new_job, id=job))
        config = replace(model.config, id=job)
        batch.changes.jobs.append(JobChange(job, {State.WAITING: 1}, True, config, [(0, Queued())]))
    batch.changes.counters = Counters(len(batch.new_jobs), 0)
    with store_of(server) as store:
        saving.commit(store, batch, time.time())


def _store_queue(server: Server, count: int) -> None:
    """Fill a queue that runs one job at a time, and leaves nearly all of the CPUs to others."""
    server.client.config({"queues.narrow.max_cpus": 0.01})
    store_waiting(server, [_LONG_JOB] * (count + 1))
    until(lambda: server.client.show(1).state is State.RUNNING, "the first job to run")


def forecasts(plan: Plan) -> Iterator[Result]:
    """`why` behind a huge queue, and short commands while forecasts are watched, against while they are not."""
    jobs, count, answers = plan.size(100_000), plan.size(4000), []
    with running(plan.disk) as server:
        _store_queue(server, jobs)

        def why(job: int) -> float:
            server.client.submit(["true"], hold=True)  # so that no earlier forecast is of the present state
            seconds, output = server.cli("why", str(job), "--json")
            found = json.loads(output)
            expect(found["position"], job - 1, f"the place of job {job}")
            expect(job > 50 or found["expected_start"] is not None, True, f"job {job} has an expected start")
            return seconds

        def alone() -> float:
            seconds, _ = server.cli("run", "--cpus", "0.9", "--array", f"1-{count}", "--", "true")
            server.expect_counts("last", succeeded=count)
            return seconds

        def watch(done: threading.Event) -> None:
            while not done.is_set():
                answers.append(server.client.why(2 + len(answers) % 40).expected_start)
                done.wait(_WATCH_SECONDS)

        def watched() -> float:
            done = threading.Event()
            with ThreadPoolExecutor(1) as threads:
                watcher = threads.submit(watch, done)
                try:
                    seconds = alone()
                finally:
                    done.set()
            watcher.result()
            return seconds

        whys = [why(job) for job in (jobs + 1, 5, jobs // 2, 50)]
        with_watcher, without = medians(2 * plan.repeats, watched, alone)
    expect(None in answers, False, "an answer to the watcher lacks its expected start")
    behind = f"the median of {len(whys)} is {ms(statistics.median(whys))}"
    yield Result(f"`why` with {jobs:,} waiting jobs: the slowest whole command", max(whys), "under", 1, " s", behind)
    work = f"`run --array 1-{count} -- true` beside {jobs:,} waiting jobs: rate with forecasts watched, over unwatched"
    behind = f"{count / with_watcher:,.0f} and {count / without:,.0f} a second; {len(answers)} answers"
    yield Result(work, without / with_watcher, "at least", 0.9, "x", behind)
