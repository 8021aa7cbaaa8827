"""A failure here means that Python has changed a private part on which `taskyard/internals` relies."""

import multiprocessing
import os
import random
import subprocess
import sys
import threading
import warnings

import pytest

from taskyard.internals import futures, interpreter


def _output_of(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_os_environ_keeps_its_variables_in_one_dictionary_of_bytes(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    assert interpreter.RAW_ENVIRON[b"COLOUR"] == b"red"
    interpreter.RAW_ENVIRON[b"COLOUR"] = b"blue"
    assert os.environ["COLOUR"] == "blue"


def test_the_functions_of_random_belong_to_one_named_generator():
    module, name = interpreter.GLOBAL_GENERATOR
    assert random.random.__self__ is getattr(sys.modules[module], name)


def test_threading_runs_an_exit_hook_while_threads_can_still_start():
    code = """
import atexit, threading
from taskyard.internals.interpreter import before_threads_are_joined
before_threads_are_joined(threading.Thread(target=print, args=["thread"]).start)
atexit.register(print, "atexit")
"""
    assert _output_of(code) == "thread\natexit\n"


def test_the_resource_tracker_can_be_found_and_stopped():
    code = """
import os
from multiprocessing import resource_tracker
from taskyard.internals.interpreter import stop_resource_tracker
resource_tracker.ensure_running()
stop_resource_tracker()
print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
os._exit(0)
"""
    assert _output_of(code) == "-9\n"


def test_the_ends_of_a_pipe_are_recognised():
    first, second = multiprocessing.Pipe()
    with first, second:
        assert interpreter.is_pipe_end(first) and type(first).__name__ == "Connection"
    assert not interpreter.is_pipe_end(object())


def test_warning_filters_are_a_list_of_five_fields_that_can_be_replaced():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        interpreter.replace_warning_filters([("error", None, UserWarning, None, 0)])
        with pytest.raises(UserWarning):
            warnings.warn("now an error", UserWarning, stacklevel=1)


def test_a_condition_is_entered_through_its_raw_lock():
    lock = threading.Lock()
    condition = futures.Condition(lock)
    assert condition.__enter__.__self__ is lock
    with condition:
        assert lock.locked()
    assert not lock.locked()


def test_events_and_futures_keep_their_state_under_such_a_condition():
    event, future = futures.new_event(), futures.FutureWithDispatch()
    futures.protect_lock(future)
    for owner in (event, future):
        conditions = [value for value in vars(owner).values() if isinstance(value, threading.Condition)]
        assert list(map(type, conditions)) == [futures.Condition]
    event.set()
    future.set_result(1)
    assert event.wait(0) and future.result(0) == 1


@pytest.mark.parametrize("finish", [lambda future: future.set_result(1), lambda future: future.cancel()])
def test_a_future_runs_its_callbacks_through_one_method(finish):
    postponed, called = [], []

    class Postponing(futures.FutureWithDispatch):
        def _dispatch_callbacks(self, run_all):
            postponed.append(run_all)

    future = Postponing()
    future.add_done_callback(called.append)
    finish(future)
    assert called == []
    postponed.pop()()
    assert called == [future]
