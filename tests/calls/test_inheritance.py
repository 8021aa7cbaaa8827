"""What a runner takes over from its client, where the standard pool offers nothing to compare with."""

import atexit
import os
import sys
import time
from pathlib import Path

import pytest

from tests.calls.bench import failure, result
from tests.contexts.programs import run
from tests.rig import PATIENCE_SECONDS, until

MACHINE = """
import os, random
WORKER = os.environ.get("TASKYARD_WORKER")
if WORKER:
    PLACE = "cluster"
else:
    PLACE = "laptop"
OPTIONS = {"worker": os.environ.get("TASKYARD_WORKER"), "rate": 1}
GENERATOR = random.Random()
connection = None
def connect():
    global connection
    connection = connection or (number for number in range(3))
    return next(connection)
def look():
    return WORKER, PLACE, OPTIONS, connect(), GENERATOR.random()
"""


def test_a_module_keeps_what_it_computes_for_itself_on_the_worker(shared):
    Path("machine.py").write_text(MACHINE)
    source = """
        import machine
        machine.OPTIONS["rate"] = 2
        machine.connect()
        *seen, drawn = taskyard.Executor().submit(machine.look).result()
        tell(*seen, drawn == machine.GENERATOR.random())
    """
    assert run(shared.rig, source) == ["w", "cluster", {"worker": "w", "rate": 2}, 0, False]


def test_no_two_runners_draw_the_same_numbers_after_numpy_was_seeded(shared):
    source = """
        import numpy
        numpy.random.seed(1)
        with taskyard.Executor(max_tasks_per_child=1) as pool:
            tell(len(set(pool.map(lambda _: numpy.random.rand(), range(3)))))
    """
    assert run(shared.rig, source) == [3]


def test_what_a_call_logs_is_in_its_logs_while_it_runs(shared):
    program = shared.start("""
        import logging, os, sys, time, taskyard
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(levelname)s: %(message)s")
        def work():
            logging.info("halfway")
            while not os.path.exists("go"): time.sleep(0.01)
        print(taskyard.Executor().submit(work).task)
    """)
    task = shared.client.job(program.stdout.readline().strip())
    until(lambda: task.logs("stderr") == b"INFO: halfway\n", "the line", seconds=20)
    shared.go()
    assert program.communicate(timeout=PATIENCE_SECONDS)[0] == "INFO: halfway\n"


def test_a_module_that_is_registered_by_value_after_a_failure_is_sent_by_value(shared):
    Path("hidden").mkdir()
    Path("hidden/helper.py").write_text("RATE = 1\ndef rate(): return RATE")
    source = """
        import cloudpickle
        sys.path.append("hidden")
        import helper
        sys.path.pop()
        def indirect(): return helper.rate()
        with taskyard.Executor() as pool:
            errors = [type(pool.submit(each).exception()).__name__ for each in (helper.rate, indirect)]
            cloudpickle.register_pickle_by_value(helper)
            tell(*errors, *[pool.submit(each).result() for helper.RATE in (1, 2) for each in (helper.rate, indirect)])
    """
    assert run(shared.rig, source) == ["ModuleNotFoundError"] * 2 + [1, 1, 2, 2]


def test_an_initializer_that_raises_fails_the_calls_with_its_error(shared):
    error = failure(shared.executor(initializer=int, initargs=["x"]).submit(os.mkdir, "ran"))
    assert isinstance(error, ValueError) and "initializer" in error.__notes__[0] and not os.path.exists("ran")


def test_what_an_initializer_assigns_outlasts_a_later_assignment_of_the_script(shared):
    source = """
        def start():
            global model
            model = "the runner's"
        with taskyard.Executor(1, initializer=start) as pool:
            seen = []
            for model in ("first", "second"):
                seen.append(pool.submit(lambda: model).result())
            tell(*seen)
    """
    assert run(shared.rig, source) == ["the runner's"] * 2


def test_a_map_gives_no_runner_more_than_max_tasks_per_child(shared):
    pids = list(shared.executor(max_tasks_per_child=30).map(lambda _: os.getpid(), range(100)))
    assert max(map(pids.count, set(pids))) == 30


def test_a_runner_that_does_not_exit_by_itself_is_killed_after_the_grace_time(own):
    own.client.config(kill_grace="1s")

    def leave_a_thread():
        import threading

        threading.Thread(target=threading.Event().wait).start()
        return os.getpid()

    with own.executor() as pool:
        runner = result(pool.submit(leave_a_thread))
    assert not os.path.exists(f"/proc/{runner}")


def test_a_running_call_obeys_a_new_time_limit(shared):
    future = shared.executor(time="1h").submit(time.sleep, 600)
    until(future.running)
    shared.rig.cli("update", future.task, "--time", "1s")
    assert "time limit of 1s" in str(failure(future))


@pytest.mark.slow
def test_dask_fills_a_cluster_that_is_larger_than_its_client(bare):
    bare.rig.add_worker("w", "--cpus", 8, "--gpus", "none")
    source = """
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        import dask
        def meet(number):
            note("arrived", number)
            deadline = time.monotonic() + 40
            while len(open("arrived").readlines()) < 8:
                assert time.monotonic() < deadline, "fewer than 8 ran at once"
                time.sleep(0.05)
            return number
        tell(*dask.compute(*map(dask.delayed(meet), range(8)), scheduler=taskyard.Executor()))
    """
    assert run(bare.rig, source) == list(range(8))


def test_a_runner_flushes_its_files_and_runs_its_exit_handlers(shared):
    def leave_open():
        sys.kept_open = open("log", "w")  # noqa: SIM115
        sys.kept_open.write("entry")
        atexit.register(os.mkdir, "at-exit")

    with shared.executor() as pool:
        result(pool.submit(leave_open))
    assert (Path("log").read_text(), Path("at-exit").exists()) == ("entry", True)


def test_a_call_that_uses_eval_loads_no_context_that_it_was_not_given(shared):
    source = """
        @taskyard.context()
        def model():
            raise ValueError("this was not needed")
        unrelated, offset = model(), 2
        def evaluate(text):
            return eval(text)
        tell(taskyard.Executor().submit(evaluate, "1 + offset").result())
    """
    assert run(shared.rig, source) == [3]


def test_joblib_sends_no_variables_of_modules_as_its_default_backend_does_not(shared):
    Path("cached.py").write_text("DATA = None\ndef look():\n    return DATA\n")
    source = """
        import cached, joblib
        cached.DATA = "loaded in the client"
        tell(*joblib.Parallel(n_jobs=2, backend="taskyard")([joblib.delayed(cached.look)()]))
    """
    assert run(shared.rig, source) == [None]


def test_a_deployed_replica_gives_each_client_the_options_that_its_module_has_parsed(shared):
    Path("parsed.py").write_text(
        "import os, sys\n"
        "OPTIONS = {'rate': sys.argv[-1], 'worker': os.environ.get('TASKYARD_WORKER')}\n"
        "def look(model):\n"
        "    return model, OPTIONS\n"
    )
    source = """
        import os, sys
        sys.argv.append(rate := open("rate").read())
        import parsed
        model = taskyard.context(os.getpid)()
        if rate == "first":
            taskyard.Client().deploy(model, detach=True)
        seen = taskyard.Executor().submit(parsed.look, model).result()
        if rate == "second":
            taskyard.Client().undeploy(model)
        tell(*seen)
    """
    Path("rate").write_text("first")
    replica, options = run(shared.rig, source)
    assert options == {"rate": "first", "worker": "w"}
    Path("rate").write_text("second")
    assert run(shared.rig, source) == [replica, {"rate": "second", "worker": "w"}]
