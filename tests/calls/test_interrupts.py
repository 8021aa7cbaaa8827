"""Ctrl-C in a client program."""

import signal

import pytest

from taskyard.model.states import State
from tests.rig import PATIENCE_SECONDS, is_alive, until


@pytest.mark.parametrize("has_job", [True, False], ids=["a later call", "the first call"])
def test_an_interrupt_at_any_step_of_submit_harms_no_other_call(shared, has_job):
    """Python takes a signal as a function begins and as a built-in returns, which is where a profiler is called."""
    lines = shared.run(f"""
        import itertools, sys, taskyard

        def interrupt_at(step):
            steps = itertools.count()
            def profile(frame, event, argument):
                name = frame.f_code.co_filename
                ours = name.endswith(("call_jobs.py", "calls/futures.py", "session.py"))
                ours = ours or frame.f_code.co_name == "_new_job"
                locks = name.endswith("threading.py") and frame.f_code.co_name in ("__enter__", "__exit__", "notify")
                if getattr(argument, "__name__", "") == "__enter__":  # `with` takes none before its block has begun
                    return
                if event in ("call", "c_return") and (ours or locks) and next(steps) == step:
                    raise KeyboardInterrupt
            sys.setprofile(profile)

        for step in itertools.count():
            with taskyard.Executor() as pool:
                if {has_job}:
                    pool.submit(abs, 1)
                try:
                    interrupt_at(step)
                    pool.submit(str, "other")
                    sys.setprofile(None)
                    break
                except KeyboardInterrupt:
                    if {has_job} or step % 2:
                        assert pool.submit(str, "mine").result(30) == "mine"
        print(step)
    """)
    assert int(lines[0]) > 5


def _interrupt(bench, code):
    program = bench.start(
        "import os, signal, threading, time, taskyard\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def call(_=None):\n"
        "    with open('pids', 'a') as file: print(os.getpid(), file=file)\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n" + code
    )
    job = int(program.stdout.readline())
    [runner] = bench.started()
    program.send_signal(signal.SIGINT)
    program.wait(PATIENCE_SECONDS)
    return job, runner


@pytest.mark.parametrize(
    "code",
    [
        "with pool: future = pool.submit(call); print(*pool.jobs); future.result()",
        "with pool: values = pool.map(call, range(3)); print(*pool.jobs); list(values)",
        "with pool: pool.submit(call); print(*pool.jobs)",
        "future = pool.submit(call); print(*pool.jobs); future.result()",
        "pool.submit(call); print(*pool.jobs)",
    ],
    ids=["in a block", "in a map", "in shutdown", "with no block", "at exit"],
)
def test_one_interrupt_ends_the_program_and_its_calls(shared, code):
    job, runner = _interrupt(shared, f"pool = taskyard.Executor(1)\n{code}")
    until(lambda: not is_alive(runner), "the call to be stopped")
    until(lambda: set(shared.client.wait(job, timeout=0).counts) == {State.CANCELLED}, "the job to be cancelled")


def test_an_interrupt_spares_detached_calls(shared):
    job, _ = _interrupt(shared, "with taskyard.Executor(detach=True) as pool: pool.submit(call); print(*pool.jobs)")
    shared.go()
    assert list(shared.client.job(job).results()) == [None]
