"""Recycled files between real clients, servers and runners: no value ever changes, and no file stays."""

import itertools
import os
import signal
from pathlib import Path

import numpy
import psutil
import pytest

from taskyard.pickling import recycling
from tests.calls.bench import result
from tests.calls.values import functions
from tests.calls.values.test_recycled_files import needs_recycling
from tests.rig import kill, until

SIZE = 1_500_000
_numbers = itertools.count(100)


@pytest.fixture(autouse=True)
def _with_recycling(tmp_path):
    needs_recycling(tmp_path)


def recycled(bench):
    """Return the inodes in the server's folder of recycled files."""
    return {entry.inode() for entry in os.scandir(Path(bench.rig.home.store, recycling.FOLDER))}


def churn(bench, pool):
    """Pass arrays both ways until some of each way have been written over a recycled file."""
    ways = set()

    def both_were_recycled():
        before, number = recycled(bench), next(_numbers)
        if result(pool.submit(functions.mapped_file, functions.filled(SIZE, number))) in before:
            ways.add("argument")
        before, array = recycled(bench), result(pool.submit(functions.filled, SIZE, number))
        assert (array == number).all()
        if functions.mapped_file(array) in before:
            ways.add("result")
        return len(ways) == 2

    for _ in range(5):
        ways.clear()
        until(both_were_recycled, "files to be recycled")


def test_values_that_are_still_held_keep_their_content(own):
    pool = own.executor(1)
    held = result(pool.submit(functions.filled, SIZE, 1))
    inodes = {functions.mapped_file(held)}
    inodes.add(result(pool.submit(functions.keep, functions.filled(SIZE, 2))))
    inodes.add(result(pool.submit(functions.keep_in_child, functions.filled(SIZE, 3))))
    blobs = Path(own.rig.home.store, "blobs")
    until(lambda: inodes.isdisjoint({entry.inode() for entry in os.scandir(blobs)}), "the server to let go of them")
    churn(own, pool)
    own.go()
    assert until(lambda: own.rig.lines("seen")) == ["3.0"]
    assert (held == 1).all() and result(pool.submit(functions.kept_numbers)) == [{2}]


def test_a_result_that_only_a_forked_child_of_the_client_holds_keeps_its_content(own):
    program = own.start(f"""
        import os, time, numpy, taskyard
        with taskyard.Executor() as pool:
            array = pool.submit(numpy.full, {SIZE // 8}, 7.0).result()
        if not os.fork():
            while not os.path.exists("go"):
                time.sleep(0.01)
            print(*numpy.unique(array))
            os._exit(0)
    """)
    assert program.wait(60) == 0
    churn(own, own.executor())
    own.go()
    assert program.stdout.read() == "7.0\n"


@pytest.mark.parametrize("size", [300_001, 1_100_001])
def test_a_recycled_file_shows_nothing_of_its_old_content(shared, size):
    pool = shared.executor()

    def new_segment_is_recycled():
        old = numpy.full(size * 3 // 2 + next(_numbers), 0xAB, "u1")
        inode = result(pool.submit(functions.mapped_file, old))
        until(lambda: inode in recycled(shared), "the server to let go of the file")
        before, array = recycled(shared), numpy.zeros(size + next(_numbers), "u1")
        inode, content = result(pool.submit(functions.segment_of, array))
        assert b"\xab" * 4 not in content
        return inode in before

    until(new_segment_is_recycled, "a file to be recycled")


def test_recycled_files_go_when_unused_and_when_the_server_stops_or_was_killed(own):
    pool = own.executor()
    churn(own, pool)
    until(lambda: not recycled(own), "the recycled files to expire")
    churn(own, pool)
    until(lambda: recycled(own))
    kill(own.rig.server_pid)
    left = set(Path(own.rig.home.store, recycling.FOLDER).iterdir())
    own.rig.start(worker=False)
    assert left and not any(path.exists() for path in left)
    churn(own, pool)
    pool.shutdown()
    until(lambda: recycled(own))
    own.rig.cli("server", "stop")
    assert not recycled(own)


def test_a_client_that_stalls_with_a_taken_file_loses_no_call_and_leaves_no_file(own):
    program = own.start(f"""
        import os, signal, numpy, taskyard
        from taskyard.transport import blob_folder
        add = blob_folder.add
        def stall_once(folder, name, descriptor):
            if "taken" in os.readlink(f"/proc/self/fd/{{descriptor}}"):
                blob_folder.add = add
                os.kill(os.getpid(), signal.SIGSTOP)
            return add(folder, name, descriptor)
        blob_folder.add = stall_once
        with taskyard.Executor() as pool:
            number = 0
            while blob_folder.add is stall_once:
                number += 1
                assert pool.submit(numpy.mean, numpy.full({SIZE // 8}, number)).result() == number
    """)
    until(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED, "the client to take a file")
    until(lambda: not recycled(own), "the taken file to expire")
    program.send_signal(signal.SIGCONT)
    assert program.wait(60) == 0


def test_results_are_right_while_runners_and_the_server_are_killed(own):
    pool, numbers = own.executor(retries=5), range(60)
    churn(own, pool)
    runner = result(pool.submit(os.getpid))
    futures = [pool.submit(numpy.negative, pool.submit(functions.echo, functions.filled(SIZE, n))) for n in numbers]
    for number in numbers:
        if number == 2:
            kill(runner)
        if number == 10:
            kill(own.rig.server_pid)
            own.rig.start(worker=False)
        assert (result(futures.pop(0)) == -number).all()
