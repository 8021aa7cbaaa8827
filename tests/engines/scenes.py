"""What every provider must do, whatever its engine."""

import re
import secrets
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from taskyard.model.text import quoted
from taskyard.pools.provider import Launch, Site
from tests.engines.daemons import in_this_network
from tests.rig import is_alive, kill, until

# Nothing listens there, so a worker with this join string stays up, and waits for its server.
NOWHERE = f"taskyard://secret@127.0.0.1:9/{'0' * 64}"
AWKWARD = "a b'c\"d $HOME $(POD_IP) $$ `id` %j;é"
# It ignores TERM, and leaves a daemon in a session of its own.
_STUBBORN = (
    "trap '' TERM; setsid sleep 1000 & echo $$ $! >> pids;"
    ' until [ -e go ]; do sleep 0.1; done; echo "on $TASKYARD_WORKER, GPUs [$CUDA_VISIBLE_DEVICES]"'
)


def slowly(condition, what):
    """`until`, for questions that cost an engine something."""
    return until(lambda: condition() or time.sleep(0.2), what, seconds=150)


def new_site(folder, pool="p"):
    return Site(store=secrets.token_hex(4), pool=pool, folder=str(folder / "pool"))


def launch(name, **more):
    return Launch(**{"name": name, "join": NOWHERE, "cpus": 1000} | more)


def seen(provider, name, state, words=""):
    def found():
        return [w for w in provider.workers() if (w.name, w.state) == (name, state) and words in w.words]

    return slowly(found, f"{name} to be {state} ({words})")[0]


def clear(provider):
    slowly(lambda: not [provider.stop(worker.name) for worker in provider.workers()], "the engine to have no worker")


def a_worker_that_cannot_start_says_why(provider):
    provider.start(launch("odd@name_1", arguments=(f"--mem={AWKWARD}",)))
    ended = seen(provider, "odd@name_1", "ended")
    assert f"{quoted(AWKWARD)} is not a size" in ended.words, ended
    clear(provider)
    provider.stop("odd@name_1")


def configure(rig, engine, **settings):
    """A server that can use the engine, with the pool `p`."""
    rig.env |= engine.env
    rig.cli("server", "start", "--no-worker", "--listen", "127.0.0.1:0")
    pool = {"max": 2, "idle_timeout": "1s"} | settings
    general = {"max_memory_percent": 100, "kill_grace": "1s"}
    rig.client.config(general | {f"pools.p.{key}": value for key, value in pool.items()})


def shows(rig, job, words):
    """Both commands give the engine's words, however they wrap them."""
    for command in (["pools"], ["why", job.id]):
        slowly(lambda: words in " ".join(rig.cli(*command).stdout.split()), f"{command} to say {words!r}")  # noqa: B023


def stubborn_task(rig):
    """A running job, and the ids of its first attempt's processes."""
    job = rig.submit(shell=_STUBBORN)
    return job, _pids(rig, 0)


def runs_again(rig, pids):
    """Never beside what is left of its first attempt."""
    again = _pids(rig, 1)
    assert not any(map(is_alive, pids))
    return again


def finish(rig, job):
    (rig.dir / "go").touch()
    rig.wait_for(job, "succeeded")


def _pids(rig, attempt):
    return [int(pid) for pid in until(lambda: rig.lines("pids")[attempt:], "an attempt", seconds=150)[0].split()]


def whole_lifetime(rig, in_the_engine):
    """From no worker to none. `in_the_engine` counts all that the engine holds for the pool."""
    with _join_strings_on_command_lines() as shown:
        assert (rig.client.workers(), in_the_engine()) == ([], 0)
        job, first_pids = stubborn_task(rig)
        first, held = rig.worker(), in_the_engine()
        assert (first.pool, first.cpus, first.gpus) == ("p", 1, [])
        assert held

        kill(first.pid)
        second_pids = runs_again(rig, first_pids)
        slowly(lambda: len(rig.client.workers()) == 1 and in_the_engine() == held, "the dead worker to be cleared")
        second = rig.worker()
        assert second.name != first.name

        kill(rig.server_pid)
        rig.cli("server", "start")
        until(lambda: rig.worker().state == "ready", "the worker to return")
        assert (rig.worker().pid, in_the_engine()) == (second.pid, held)
        assert all(map(is_alive, second_pids))

        finish(rig, job)
        assert rig.cli("logs", job.id).stdout == f"on {second.name}, GPUs []\n"
        assert len(rig.lines("pids")) == 2
        slowly(lambda: not rig.client.workers() and not in_the_engine(), "the pool to shrink to nothing")
        assert not any(map(is_alive, [second.pid, *second_pids]))
    assert not shown


@contextmanager
def _join_strings_on_command_lines():
    shown, done = set(), threading.Event()

    def watch():
        while not done.wait(0.05):
            for process in in_this_network():
                with suppress(psutil.Error):
                    if re.search(r"taskyard://[\w.-]+@", line := " ".join(process.cmdline())):
                        shown.add(line)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield shown
    finally:
        done.set()
        watcher.join()
