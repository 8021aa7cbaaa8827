"""Values between a client, a server and a worker that share a disk."""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy
import pandas
import psutil
import pytest

from taskyard.model import blob_names
from tests.calls.bench import failure, result
from tests.calls.values import functions
from tests.rig import kill, until
from tests.worker.scenes import add_worker_on_small_disk

SIZES = [1000, 2100, 10_000, 70_000, 300_000, 5_000_000]


def segments(bench):
    return [path for path in Path(bench.rig.home.store, "blobs").iterdir() if blob_names.is_segment(path.name)]


def leftovers(bench):
    """List the segments in the store and in workers' folders, and the deleted ones that are still open."""
    home = Path(bench.rig.home.path)
    found = [*segments(bench), *home.glob("workers/*/results/*")]
    found += [path for path in home.glob("workers/*/blobs/*") if blob_names.is_segment(path.name)]
    for process in (psutil.Process(), *bench.rig.processes()):
        with suppress(OSError):
            paths = [os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.is_symlink()]
            found += [path for path in paths if path.startswith(f"{home}/store/blobs/")]
    return found


def test_values_of_every_size_and_kind_go_there_and_back(shared):
    pool = shared.executor()
    arrays = [numpy.random.rand(size // 8) for size in SIZES for _ in range(3)]
    assert all(map(numpy.array_equal, pool.map(functions.echo, arrays), arrays))
    for array in arrays[::3]:
        frame = pandas.DataFrame({"x": array, "y": array > 0.5})
        value = {"bytes": array.tobytes(), "frame": frame, "list": array[:50_000].tolist(), "array": array}
        got = result(pool.submit(dict, **value))
        assert (got["bytes"], got["list"]) == (value["bytes"], value["list"])
        assert got["frame"].equals(frame) and numpy.array_equal(got["array"], array)


@pytest.mark.parametrize("size", SIZES[2:])
def test_each_call_gets_a_private_writable_value_as_it_was_at_submit(shared, size):
    pool, array = shared.executor(), functions.filled(size, 1)
    futures = [pool.submit(functions.add_in_place, array, amount) for amount in range(6)]
    array[:] = -1
    assert [result(future) / len(array) for future in futures] == [1, 2, 3, 4, 5, 6]
    results = [result(future) for future in [pool.submit(functions.filled, size, 2) for _ in range(6)]]
    results[0] += 1
    assert [set(each) for each in results] == [{3}] + [{2}] * 5


@pytest.mark.parametrize("size", [80, 10_000, 1_000_000])
def test_a_read_only_array_arrives_writable(shared, size):
    pool, ones = shared.executor(), functions.filled(size, 1)
    (view := ones.view()).flags.writeable = False
    for array in (view, numpy.frombuffer(ones.tobytes())):
        assert result(pool.submit(functions.add_in_place, array, 1)) == 2 * len(ones)
        assert not array.flags.writeable and set(array) == {1}
    assert result(pool.submit(numpy.frombuffer, ones.tobytes())).flags.writeable


def test_arguments_that_are_stored_together_still_share_their_parts(shared):
    part = list(range(5000))
    first, (second,) = result(shared.executor().submit(lambda *both: both, part, [part]))
    assert first is second


def test_a_large_argument_is_written_once_survives_the_server_and_is_mapped(bare):
    pool, array = bare.executor(), numpy.random.rand(500_000)
    futures = [pool.submit(functions.mapped_file, array) for _ in range(3)]
    assert futures[-1].task
    (segment,) = segments(bare)
    inode = segment.stat().st_ino
    kill(bare.rig.server_pid)
    bare.rig.start(worker=False).add_worker("w", "--cpus", 2, "--gpus", "none")
    assert [result(future) for future in futures] == [inode] * 3
    assert functions.mapped_file(result(pool.submit(functions.echo, array)))


def test_an_argument_that_the_server_has_freed_can_be_used_again(own):
    pool, array = own.executor(), numpy.ones(100_000)
    for _ in range(3):
        assert result(pool.submit(numpy.sum, array)) == len(array)
        until(lambda: not leftovers(own), "the argument to be freed")


def test_a_slow_call_and_a_crash_cost_their_batch_no_result_and_leave_no_file(own):
    pool, work = own.executor(), functions.filled_unless_slow_or_fatal
    futures = [pool.submit(work, 10_000, number, slow=200, fatal=300) for number in range(400)]
    quick = [number for number in range(400) if number not in (200, 300)]
    assert [set(result(futures[number])) for number in quick] == [{number} for number in quick]
    own.go()
    assert set(result(futures[200])) == {200}
    assert "ended its Python process" in str(failure(futures[300]))
    pool.shutdown()
    until(lambda: not leftovers(own), "all segments to be deleted")


def test_a_forked_child_that_returns_from_a_call_leaves_the_stored_results_alone(shared):
    with shared.executor(1) as pool:
        arrays = list(pool.map(functions.filled_after_a_fork, [30_000] * 41, range(41)))
    assert [set(array) for array in arrays] == [{number} for number in range(41)]


@pytest.mark.parametrize(("error", "status"), [([SystemExit], 0), ([SystemExit, 3], 3), ([ValueError], 1)])
def test_a_forked_child_that_raises_from_a_call_exits_as_python_would(shared, error, status):
    assert result(shared.executor().submit(functions.status_of_child_that_raises, *error)) == status


@pytest.mark.parametrize("records", [3, 400])
def test_log_records_come_with_a_stored_result(shared, caplog, records):
    with caplog.at_level(logging.WARNING), shared.executor() as pool:
        assert set(result(pool.submit(functions.filled_and_logged, 1_000_000, records))) == {1}
    assert caplog.messages == [f"record {number}" for number in range(records)]


def test_a_client_that_is_killed_before_its_calls_are_saved_leaves_no_file(bare):
    program = bare.start("""
        import os, signal, taskyard
        from taskyard.client.calls.websocket import WebSocket
        pool = taskyard.Executor()
        assert pool.submit(len, b"").task
        WebSocket.send = lambda link, message: os.kill(os.getpid(), signal.SIGSTOP)
        pool.submit(len, bytes(1_000_000)).result()
    """)
    until(lambda: segments(bare) and psutil.Process(program.pid).status() == psutil.STATUS_STOPPED)
    program.send_signal(signal.SIGKILL)
    until(lambda: not leftovers(bare), "its segment to be deleted")


def test_values_that_a_power_cut_has_damaged_fail_their_calls_and_can_be_sent_again(bare):
    pool, arrays = bare.executor(), [functions.filled(size, 1) for size in (10_000, 1_000_000)]
    futures = [pool.submit(numpy.mean, array) for array in arrays]
    assert futures[-1].task
    kill(bare.rig.server_pid)
    for path in segments(bare):
        path.write_bytes(bytes(path.stat().st_size))
    bare.rig.start(worker=False).add_worker("w", "--cpus", 2, "--gpus", "none")
    assert ["is damaged" in str(failure(future)) for future in futures] == [True, True]
    assert [result(pool.submit(numpy.mean, array)) for array in arrays] == [1, 1]


@pytest.mark.parametrize("detach", [False, True])
def test_only_the_values_of_detached_calls_are_synced(own, monkeypatch, detach):
    synced, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.append(os.fstat(file).st_ino), sync(file)))
    own.client.drain("w")
    future = own.executor(detach=detach).submit(functions.echo, numpy.ones(100_000))
    assert future.task
    (argument,) = segments(own)
    assert (argument.stat().st_ino in synced, argument.parent.stat().st_ino in synced) == (detach, detach)
    own.client.resume("w")
    until(future.done)
    (returned,) = set(segments(own)) - {argument}
    assert blob_names.must_sync(returned.name) == detach


def test_a_result_that_does_not_fit_on_the_worker_fails_its_call_and_leaves_no_file(bare):
    folder = bare.rig.home.file("workers")
    worker, pool = add_worker_on_small_disk(bare.rig, folder, "8M"), bare.executor()
    assert "cannot store the call's result on its worker: No space left" in str(failure(pool.submit(bytes, 20 << 20)))
    assert psutil.disk_usage(f"/proc/{worker.pid}/root{folder}").used < 2 << 20
    assert result(pool.submit(bytes, 1 << 20)) == bytes(1 << 20)
