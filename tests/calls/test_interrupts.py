"""Ctrl-C in a client program."""

import pytest


@pytest.mark.parametrize("has_job", [True, False], ids=["a later call", "the first call"])
def test_an_interrupt_at_any_step_of_submit_harms_no_other_call(shared, has_job):
    """Python takes a signal as a function begins and as a built-in returns, which is where a profiler is called."""
    lines = shared.run(f"""
        import itertools, sys, taskyard

        def interrupt_at(step):
            steps = itertools.count()
            def profile(frame, event, argument):
                name = frame.f_code.co_filename
                ours = name.endswith(("calljobs.py", "session.py")) or frame.f_code.co_name == "_new_job"
                locks = name.endswith("threading.py") and frame.f_code.co_name in ("__enter__", "__exit__", "notify")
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
