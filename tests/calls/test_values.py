"""Large values, and how long arguments and results are kept."""

import asyncio
import hashlib
import itertools
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
from msgspec import msgpack

from taskyard.model.messages.wire import MAX_REPORT_BYTES, Ended
from taskyard.model.states import Cause
from taskyard.transport import blobs
from taskyard.worker.agent.outbox import Outbox
from taskyard.worker.agent.transfers import Transfers
from tests.calls import work
from tests.calls.bench import failure, result
from tests.rig import PATIENCE_SECONDS, kill, until
from tests.worker.scenes import add_worker_on_small_disk

MEGABYTE = 2**20


@pytest.mark.slow
def test_200_megabytes_go_there_and_back_while_the_worker_stays_in_touch(own):
    value = os.urandom(MEGABYTE) * 200
    assert result(own.executor().submit(bytes.swapcase, value)) == value.swapcase()
    assert "silent" not in own.rig.logs()
    assert "detached" not in own.rig.logs()


def test_an_argument_of_many_calls_is_stored_once_and_reaches_the_worker_once(bare):
    pool, value = bare.executor(), os.urandom(MEGABYTE * 5 // 4)
    assert pool.submit(work.blob_identity, b"").task
    before = bare.stored()[2]  # the function, and the variables of this process's modules
    futures = [pool.submit(work.blob_identity, value) for _ in range(1000)]
    assert futures[-1].task
    assert bare.stored()[2] == before + 1
    bare.rig.add_worker("w", "--cpus", 2, "--gpus", "none")
    ((_only_copy,),) = {result(future) for future in futures}


@pytest.mark.slow
def test_thousands_of_values_just_too_small_for_a_blob_get_through(own):
    pool, size = own.executor(), 60_000
    assert set(pool.map(len, itertools.repeat(b"x" * size, 5000), timeout=2 * PATIENCE_SECONDS)) == {size}
    assert set(map(len, pool.map(bytes, [size] * 5000, timeout=2 * PATIENCE_SECONDS))) == {size}
    assert "detached" not in own.rig.logs()


def test_a_worker_keeps_only_so_much_of_what_no_call_needs(bare, monkeypatch, tmp_path):
    monkeypatch.setattr("taskyard.worker.agent.transfers._KEEP_BYTES", 150)
    values = {hashlib.sha256(content).hexdigest(): content for content in (bytes([n]) * 100 for n in range(4))}
    names = sorted(values)
    for name in names:
        blobs.upload(bare.client.endpoint, name, values[name])

    async def fetch_and_tidy():
        cache = Transfers(
            SimpleNamespace(home=str(tmp_path), file=lambda name: tmp_path / name), bare.client.endpoint, set()
        )
        done = asyncio.Future()
        cache.fetch(tmp_path / "blobs", names, done.set_result)
        assert await done is None
        cache.tidy({names[0]}, everything=False)

    asyncio.run(fetch_and_tidy())
    assert sorted(os.listdir(tmp_path / "blobs")) == [names[0], *names[2:]]


def test_an_argument_that_does_not_fit_on_the_worker_fails_its_call_and_leaves_no_file(bare):
    folder = bare.rig.home.file("workers")
    worker, pool = add_worker_on_small_disk(bare.rig, folder, "8M"), bare.executor()
    assert "No space left" in str(failure(pool.submit(len, bytes(20 * MEGABYTE))))
    assert psutil.disk_usage(f"/proc/{worker.pid}/root{folder}").used < 2 * MEGABYTE
    assert result(pool.submit(len, bytes(MEGABYTE))) == MEGABYTE


def test_results_that_pile_up_are_reported_in_parts_that_the_server_takes():
    outbox = Outbox(spool=None)
    for position in range(1000):
        outbox.ended(Ended((1, position), Cause.EXITED, 0, 0, 0, values=[bytes(60_000)]))
    reports = []
    while outbox.has_news:
        reports.append(outbox.take_report())
        if len(reports) % 2 == 0:
            assert not outbox.has_news or len(reports[-1].ended) < 10  # no more until the server has taken those
            outbox.acknowledge(reports[-1].number)
    assert sum(len(report.ended) for report in reports) == 1000
    assert max(len(msgpack.encode(report)) for report in reports) < MAX_REPORT_BYTES


def test_values_are_freed_once_delivered_and_records_stay(own):
    with own.executor() as pool:
        futures = [pool.submit(bytes.swapcase, os.urandom(size)) for size in (10, MEGABYTE, 10, MEGABYTE)]
        assert [len(result(future)) for future in futures] == [10, MEGABYTE] * 2
        del futures[1]  # the other large result stays, since its future could still become an argument
        until(lambda: own.stored() <= (0, 0, 2), "all but the function and that result to be freed")
    assert own.stored() == (0, 0, 0)
    assert own.job_of(futures[0]).show().counts == {"succeeded": 4}
    until(lambda: not own.worker_files("results"))


def test_retry_refuses_a_call_whose_arguments_are_gone(shared):
    future = shared.executor().submit(work.fail, KeyError)
    assert isinstance(failure(future), KeyError)
    assert "Submit them again" in shared.rig.cli("retry", future.task, status=1).stderr
    assert shared.client.job(future.task).state == "failed"


def test_detached_calls_outlive_their_client_and_keep_their_values_until_pruned(bare):
    (job_id,) = bare.run("""
        import taskyard
        pool = taskyard.Executor(detach=True)
        pool.map(bytes, [1, 2**20, 3])
        print(*pool.jobs)
    """)
    kill(bare.rig.server_pid)
    bare.rig.start(worker=False).add_worker("w", "--cpus", 2, "--gpus", "none")
    job = bare.client.job(job_id)
    for _ in range(2):
        assert job.results(PATIENCE_SECONDS) == [bytes(1), bytes(2**20), bytes(3)]
    assert job.task(2).results(PATIENCE_SECONDS) == [bytes(3)]
    until(lambda: bare.client.prune("0s"))
    until(lambda: bare.stored() == (0, 0, 0))


def test_a_client_that_pauses_costs_the_server_no_memory_and_then_gets_every_result(own):
    program = own.start("""
        import os, signal, taskyard
        def make(number):
            while not os.path.exists("go"):
                pass
            return number, bytes(50_000)
        pool = taskyard.Executor()
        results = pool.map(make, range(5000))
        print(*pool.jobs)
        os.kill(os.getpid(), signal.SIGSTOP)
        print([number for number, _ in results] == list(range(5000)))
    """)
    job, server = own.client.job(int(program.stdout.readline())), psutil.Process(own.rig.server_pid)
    until(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED)
    before = server.memory_info().rss
    own.go()
    until(lambda: job.show(tasks=0).counts.get("succeeded") == 5000, "all the calls")
    assert server.memory_info().rss - before < 5000 * 50_000 * 0.6  # results on their way in take about 70M
    program.send_signal(signal.SIGCONT)
    assert program.stdout.readline() == "True\n"
