"""What calls print, and the errors that say which item failed or what to do instead."""

import asyncio
import os
import subprocess
import sys
import textwrap

import pytest

import taskyard
from tests.calls import work
from tests.calls.bench import failure, result
from tests.rig import PATIENCE_SECONDS, kill, until


def streams_of(bench, code):
    (bench.dir / "script.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, env=bench.rig.env, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def test_output_shows_before_the_result_and_stays_in_the_logs(shared, capfd):
    pool = shared.executor()
    result(future := pool.submit(work.say, 1))
    assert capfd.readouterr() == ("out 1\n", "err 1\n")
    assert shared.client.job(future.task).logs() == b"out 1\n"
    list(pool.map(work.say, range(300)))
    out, err = capfd.readouterr()
    assert sorted(out.splitlines()) == sorted(f"out {number}" for number in range(300)) and err.count("\n") == 300
    result(pool.submit(os.system, r"printf 'child \377'"))
    assert capfd.readouterr().out == "child \ufffd"


def test_echo_can_be_turned_off(shared, capfd):
    result(future := shared.executor(echo=False).submit(work.say, 1))
    assert capfd.readouterr() == ("", "") and shared.client.job(future.task).logs()


def test_output_shows_while_the_call_runs_and_once_across_a_restart(own, capfd):
    future, seen = own.executor().submit(work.say_and_wait), []
    until(lambda: seen.append(capfd.readouterr().out) or "".join(seen) == "so far so good\n")
    kill(own.rig.server_pid)
    own.rig.start()
    own.go()
    result(future)
    assert capfd.readouterr().out == ""


def test_stderr_shows_while_the_call_runs_but_a_traceback_that_comes_early_does_not(shared):
    program = shared.start("""
        import os, sys, time, taskyard
        from taskyard.client.calls import echo
        sys.stderr = sys.stdout

        class Slow(Exception):
            def __del__(self):  # in the runner, this comes between the traceback and the result
                time.sleep(0.3)

        def complain():
            print("working", file=sys.stderr)
            while not os.path.exists("go"):
                time.sleep(0.01)

        def fail():
            raise Slow

        with taskyard.Executor() as pool:
            pool.submit(complain).result()
        echo._HOLD_SECONDS = 600  # so that a loaded machine cannot make the result late
        with taskyard.Executor() as pool:
            print(repr(pool.submit(fail).exception()))
    """)
    assert program.stdout.readline() == "working\n"
    shared.go()
    assert program.stdout.read() == "Slow()\n"


def test_tracebacks_and_log_records_are_not_shown_twice(shared):
    assert streams_of(
        shared,
        """
        import logging, sys, time, taskyard
        logging.basicConfig(format="%(levelname)s %(message)s")

        def work(seconds):
            logging.warning("careful")
            print("mine", file=sys.stderr)
            time.sleep(seconds)
            raise KeyError(seconds)

        with taskyard.Executor() as pool:
            for seconds in (0, 0.3):
                print(repr(pool.submit(work, seconds).exception()))
        """,
    ) == ("KeyError(0)\nKeyError(0.3)\n", "mine\nWARNING careful\n" * 2)


def test_a_stream_that_takes_only_text_or_is_closed_costs_no_result(shared):
    assert streams_of(
        shared,
        """
        import contextlib, io, os, time, taskyard

        def in_halves():
            os.write(1, "é".encode()[:1])
            time.sleep(0.3)
            os.write(1, "é".encode()[1:])

        with taskyard.Executor() as pool:
            with contextlib.redirect_stdout(text := io.StringIO()):
                pool.submit(in_halves).result()
                shown = text.getvalue()
                text.close()
                pool.submit(print, "lost").result()
            print(shown)
        """,
    ) == ("é\n", "")


def test_an_exception_from_map_names_its_item(shared):
    pool = shared.executor()
    with pytest.raises(ValueError, match="invalid literal") as raised:
        list(pool.map(int, ["1"] * 2000 + ["one"], [10] * 2001))
    assert raised.value.__notes__ == ["This came from the item at index 2000 of map(): 'one', 10"]
    with pytest.raises(TypeError) as raised:
        list(pool.map(abs, [1, 2, 3, "x" * 10**6], buffersize=2))
    assert "index 3 of map(): 'xxx" in (note := raised.value.__notes__[0]) and len(note) < 250
    with pytest.raises(taskyard.CallFailed) as raised:
        list(pool.map(work.square_or_end, range(9), [5] * 9, [3] * 9))
    assert raised.value.__notes__ == ["This came from the item at index 5 of map()."]
    assert not hasattr(failure(pool.submit(int, "one")), "__notes__")


def test_the_item_is_counted_across_the_jobs_of_one_map(shared):
    one, two = map(taskyard.context(keep="1s")(str), (1, 2))
    with pytest.raises(ValueError, match="index 4 of map"):
        list(shared.executor().map(int, [one, two, two, one, "x", one]))


def test_a_coroutine_function_is_awaited(shared):
    async def halve(number):
        await asyncio.sleep(0)
        return 1 / number

    pool = shared.executor()
    assert list(pool.map(halve, [1, pool.submit(halve, 2)])) == [1, 2]
    assert isinstance(failure(pool.submit(halve, 0)), ZeroDivisionError)


def test_a_generator_gets_an_error_that_says_what_to_do(shared):
    def numbers():
        yield 1

    async def later_numbers():
        yield 1

    for function in (numbers, later_numbers, lambda: (each for each in "ab")):
        error = failure(shared.executor().submit(function))
        assert isinstance(error, TypeError) and "Return a list instead" in str(error)


def test_a_debugger_gets_an_error_that_says_what_to_do(shared, monkeypatch):
    def stop():
        breakpoint()
        return "went on"

    def trace():
        import pdb

        pdb.set_trace()
        return "went on"

    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    assert "Call the function directly" in str(failure(shared.executor().submit(stop)))
    assert "Call the function directly" in failure(shared.executor(echo=False).submit(trace)).__notes__[0]
    assert result(shared.executor(env={"PYTHONBREAKPOINT": "0"}).submit(stop)) == "went on"
