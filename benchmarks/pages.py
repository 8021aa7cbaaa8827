"""The pages: beside a long history, and as a load on the server."""

import random
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlsplit

from msgspec.structs import replace

from benchmarks.measuring import Plan, Result, expect, medians, ms
from benchmarks.servers import TASKYARD, Server, running
from taskyard.model.command.spec import JobSpec
from taskyard.model.messages.wire import STDOUT, Ended, Output
from taskyard.model.records import Attempt, Charge, Counters, JobChange
from taskyard.model.states import Cause, State
from taskyard.model.task_status import Finished, Queued, TaskStatus
from taskyard.server.api.submitting import prepare
from taskyard.store import saving
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.store.output import Arrival
from taskyard.system.home import Home

_PAGE_REPEATS = 6  # times the plan's, since one page is short and noisy
_OPEN_PAGES = ["/", "/jobs", "/jobs?state=running", "/jobs/last", "/usage"]
_WEEK_HOURS = 7 * 24
_PAGES = {  # and words that each must hold
    "/": "Machines",
    "/jobs": "fit-",
    "/jobs?before=2": "fit-1<",
    "/jobs?q=fit": "fit-",
    "/jobs?q=nothing": "No job matches",
    "/jobs?state=lost": "No job matches",
    "/jobs?queue=none": "No job matches",
    "/jobs?user=user1": "fit-",
    "/jobs?q=fit&state=running": "No job matches",
    "/jobs?state=succeeded&user=no-such-user": "No job matches",
    "/jobs/1": "hello",
    "/usage": "user1",
}


class _Browser:
    def __init__(self, link: str) -> None:
        self._address, self._cookie = urlsplit(link).netloc, ""
        self.load(link.partition(self._address)[2], status=303)

    def load(self, path: str, status: int = 200) -> str:
        with closing(HTTPConnection(self._address)) as connection:
            connection.request("GET", path, headers={"Cookie": self._cookie})
            answer = connection.getresponse()
            expect(answer.status, status, f"the status of {path.partition('secret')[0]}")
            self._cookie = answer.headers.get("Set-Cookie", self._cookie).partition(";")[0]
            return answer.read().decode()

    def seconds_for(self, path: str, words: str) -> float:
        began = time.perf_counter()
        page = self.load(path)
        seconds = time.perf_counter() - began
        expect(words in page, True, f"{path} holds {words!r}")
        return seconds


@contextmanager
def browser_of(server: Server) -> Iterator[_Browser]:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([TASKYARD, "web", "--no-browser"], env=server.env, text=True, **pipes) as web:
        try:
            yield _Browser(web.stdout.readline().strip())
        finally:
            web.terminate()


@contextmanager
def store_of(server: Server) -> Iterator[SqliteStore]:
    server.cli("server", "stop")
    with closing(SqliteStore(Home(server.env["TASKYARD_HOME"]).store)) as store:
        yield store
    server.cli("server", "start")


def _store_jobs(server: Server, count: int) -> None:
    """Of 10 users in 3 queues, over a week. The older half have ended, one in 50 by failing; the rest are held."""
    model = prepare(JobSpec(command=["echo", "hello"]), "", None)
    server.client.config({f"queues.queue{number}.weight": 1 for number in range(3)})
    with store_of(server) as store:
        for hour in range(_WEEK_HOURS):
            batch, at = saving.Batch(), time.time() - 3600 * (_WEEK_HOURS - 1 - hour)
            for job in range(count * hour // _WEEK_HOURS + 1, count * (hour + 1) // _WEEK_HOURS + 1):
                owner = {"user": f"user{job % 10}", "queue": f"queue{job % 3}"}
                is_held = job > count // 2
                state = State.HELD if is_held else State.SUCCEEDED if job % 50 else State.FAILED
                config, runs = replace(model.config, id=job, **owner), [(0, _status(state))]
                batch.new_jobs.append(replace(model.new_job, id=job, name=f"fit-{job}", **owner))
                batch.changes.jobs.append(JobChange(job, {state: 1}, is_held, config, runs, finished=not is_held))
                end = Ended((job, 0), Cause.EXITED, at - 9, at, int(job % 50 == 0), seconds=9, cpu_seconds=8)
                attempt = Attempt(job, end.key, 1, "w", 1000, (), end.started_at, end)
                attempt.charge = Charge(*owner.values(), 1000, 0, 0, None)
                batch.changes.attempts += [] if is_held else [attempt]
                batch.output += [Arrival(job, 1, Output(end.key, STDOUT, 0, b"hello\n"))] * (job == 1)
                batch.changes.counters = Counters(job, job)
            saving.commit(store, batch, at)
    expect(server.client.job("1").id + server.client.submit(["true"]).id, count + 2, "the first and the next id")


def pages(plan: Plan) -> Iterator[Result]:
    """Each page beside a long history, against one a hundredth as long."""
    few, many = plan.size(1000), plan.size(100_000)
    with running(plan.disk) as first, running(plan.disk) as second:
        _store_jobs(first, few)
        _store_jobs(second, many)
        with browser_of(first) as short, browser_of(second) as long:
            times = {
                path: medians(
                    plan.repeats * _PAGE_REPEATS, *(partial(b.seconds_for, path, words) for b in (long, short))
                )
                for path, words in _PAGES.items()
            }
    worst = max(times, key=lambda path: times[path][0] / times[path][1])
    (slow, quick), longest = times[worst], max(each[0] for each in times.values())
    work = f"{many:,} stored jobs over {few:,}: time for a page, the worst of {len(times)}"
    behind = f"`{worst}`, {ms(slow)} and {ms(quick)}; the slowest page takes {ms(longest)}"
    yield Result(work, slow / quick, "at most", 3, "x", behind)


def _status(state: State) -> TaskStatus:
    if state is State.SUCCEEDED or state is State.FAILED:
        return Finished(state=state)
    return Queued(held=True)


def _store_mixed_job(store: SqliteStore, job: int, tasks: int) -> None:
    """Nine tenths have ended, and a random tenth of those failed. The rest are held."""
    chance, ended = random.Random(job), tasks * 9 // 10
    states = [State.FAILED if chance.random() < 0.1 else State.SUCCEEDED for _ in range(ended)]
    states += [State.HELD] * (tasks - ended)
    starts = [at for at, state in enumerate(states) if at == 0 or state is not states[at - 1]]
    runs = [(at, _status(states[at])) for at in starts]
    made, batch = prepare(JobSpec(command=["true"], array=f"1-{tasks}"), "user", None), saving.Batch()
    made.config.id = made.new_job.id = job
    batch.new_jobs.append(made.new_job)
    batch.changes.jobs.append(JobChange(job, dict(Counter(states)), True, made.config, runs))
    batch.changes.counters = Counters(job, 0)
    saving.commit(store, batch, time.time())


def task_map(plan: Plan) -> Iterator[Result]:
    """The page of a huge job with scattered failures, against one a hundredth as large."""
    few, many = plan.size(10_000), plan.size(1_000_000)
    with running(plan.disk) as server:
        with store_of(server) as store:
            _store_mixed_job(store, 1, many)
            _store_mixed_job(store, 2, few)
        with browser_of(server) as browser:
            loads = (partial(browser.seconds_for, f"/jobs/{job}", 'class="map"') for job in (1, 2))
            large, small = medians(plan.repeats * _PAGE_REPEATS, *loads)
    work = f"the page of a job of {many:,} tasks over {few:,}: time"
    yield Result(work, large / small, "at most", 3, "x", f"{ms(large)} and {ms(small)}")


def open_pages(plan: Plan) -> Iterator[Result]:
    """Short commands while five pages update, against none."""
    count, loads = plan.size(4000), []
    with running(plan.disk) as server, browser_of(server) as browser:
        server.cli("run", "--", "true")
        period = int(re.search(r'hx-trigger="every (\d+)s"', browser.load("/"))[1])

        def alone() -> float:
            seconds, _ = server.cli("run", "--array", f"1-{count}", "--", "true")
            server.expect_counts("last", succeeded=count)
            return seconds

        def keep_open(closed: threading.Event, number: int) -> None:
            pause = period * number / len(_OPEN_PAGES)
            while not closed.wait(pause):
                loads.append(browser.seconds_for(_OPEN_PAGES[number], 'id="live"'))
                pause = max(period - loads[-1], 0)

        def watched() -> float:
            closed = threading.Event()
            with ThreadPoolExecutor(len(_OPEN_PAGES)) as threads:
                tabs = [threads.submit(keep_open, closed, number) for number in range(len(_OPEN_PAGES))]
                try:
                    seconds = alone()
                finally:
                    closed.set()
            for tab in tabs:
                tab.result()
            return seconds

        with_pages, without = medians(4 * plan.repeats, watched, alone)  # one run varies by more than 10%
    work = f"`run --array 1-{count} -- true`: rate with five pages open, over none"
    behind = f"{count / with_pages:,.0f} and {count / without:,.0f} a second; {len(loads)} pages were loaded"
    yield Result(work, without / with_pages, "at least", 0.9, "x", behind)
