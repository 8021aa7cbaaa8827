"""What a call finds around it: code, directory, environment, arguments and globals."""

import os
import sys

import pytest

from taskyard import pickling
from tests.calls import work
from tests.calls.bench import reasons, result
from tests.notebook import notebook
from tests.rig import PATIENCE_SECONDS


def test_a_call_has_the_directory_environment_and_arguments_of_its_submission(shared, monkeypatch):
    pool, futures, values = shared.executor(), [], []
    for colour in ("red", "blue"):
        (shared.dir / colour).mkdir()
        monkeypatch.chdir(shared.dir / colour)
        monkeypatch.setenv("COLOUR", colour)
        values.append(colour)
        futures += pool.submit(work.surroundings), pool.submit(list, values)
    values.clear()
    expected = [(str(shared.dir / "red"), "red"), ["red"], (str(shared.dir / "blue"), "blue"), ["red", "blue"]]
    assert [result(future) for future in futures] == expected


def test_a_call_has_the_globals_of_its_submission(shared):
    assert shared.run("""
        import taskyard
        def scaled(): return factor * helper()
        def helper(): return offset
        def total(): return sum(parts)
        with taskyard.Executor() as pool:
            futures, parts = [], []
            for factor, offset in ((1, 1), (2, 1), (2, 5)):
                parts.append(offset)
                futures += pool.submit(scaled), pool.submit(total)
            print([future.result() for future in futures])
    """) == ["[1, 1, 2, 2, 10, 7]"]


def test_the_next_call_sees_nothing_of_what_a_call_changed(shared):
    pool, values = shared.executor(1), list(range(100_000))
    first, second = [result(pool.submit(work.disturb, values)) for _ in range(2)]
    assert first == second == (first[0], str(shared.dir), None, "\n", 100_000)


@pytest.mark.parametrize("mischief", ["os.close(1); os.close(2)", "sys.stdout.close()", "sys.stdout = None"])
def test_the_next_call_can_print_whatever_a_call_did_to_its_streams(shared, mischief):
    pool = shared.executor(1)
    result(pool.submit(exec, f"import os, sys; {mischief}", {}))
    result(future := pool.submit(work.say, 1))
    task = shared.client.job(future.task)
    assert (task.logs(), task.logs("stderr")) == (b"out 1\n", b"err 1\n")


def test_random_numbers_differ_from_call_to_call(shared):
    assert (
        shared.run("""
        import numpy, taskyard
        from numpy.random import rand
        from random import random
        with taskyard.Executor() as pool:
            for draw in (lambda: numpy.random.rand(), lambda: rand(), lambda: random(), rand):
                print(len({future.result() for future in [pool.submit(draw) for _ in range(8)]}))
    """)
        == ["8"] * 4
    )


def test_a_function_from_a_script_has_the_runners_environ_and_its_own_lines_in_a_traceback(shared):
    worker, *remote = shared.run("""
        import taskyard
        from os import environ
        def look_up(name):
            return environ[name]
        with taskyard.Executor() as pool:
            print(pool.submit(look_up, "TASKYARD_WORKER").result())
            print(pool.submit(look_up, "NOTHING").exception().__cause__)
    """)
    assert worker == "w"
    assert f'  File "{shared.dir}/script.py", line 5, in look_up' in remote
    assert "    return environ[name]" in remote


def test_a_new_client_gets_the_new_code_of_a_module_beside_its_script(shared):
    script = """
        import beside, taskyard
        def own(): return "script"
        with taskyard.Executor() as pool:
            print(pool.submit(own).result(), pool.submit(beside.version).result())
    """
    for version in ("old", "newer"):
        (shared.dir / "beside.py").write_text(f"def version(): return {version!r}")
        assert shared.run(script) == [f"script {version}"]


def test_a_client_that_reloads_a_module_gets_the_new_code(shared):
    (shared.dir / "beside.py").write_text("def version(_): return 'old'")
    assert shared.run("""
        import beside, importlib, pathlib, taskyard
        with taskyard.Executor() as pool:
            print(*set(pool.map(beside.version, range(50))), pool.submit(beside.version, 0).result())
            pathlib.Path("beside.py").write_text("def version(_): return 'newer'")
            importlib.reload(beside)
            print(pool.submit(beside.version, 0).result(), *set(pool.map(beside.version, range(50))))
    """) == ["old old", "newer newer"]


@pytest.mark.slow
def test_functions_and_classes_from_a_jupyter_kernel_run_as_last_defined(shared):
    cells = [
        "import dataclasses, taskyard\npool = taskyard.Executor()",
        "@dataclasses.dataclass\nclass Box:\n    value: int",
        "def wrap(n): return Box(n + 1)",
        "print(pool.submit(wrap, 1).result() == Box(2))",
        "def wrap(n): return Box(n * 10)",
        "print(list(pool.map(wrap, [1, 2])))",
    ]
    with notebook(shared.rig) as run:
        text = "".join(map(run, cells))
    assert text == "True\n[Box(value=10), Box(value=20)]\n"


def _add_worker_with_its_own_files(bench, folder):
    folder.mkdir()
    options = "--cpus", 2, "--gpus", "none", "--no-shared-files"
    bench.rig.add_worker("apart", *options, cwd=folder, env={"COLOUR": "the worker's"})


def test_a_worker_without_shared_files_uses_its_own_surroundings_and_what_was_given(bare, tmp_path, monkeypatch):
    _add_worker_with_its_own_files(bare, tmp_path / "apart")
    monkeypatch.setenv("COLOUR", "the client's")
    monkeypatch.setattr(sys, "executable", "/no/such/python")

    def surroundings():
        return os.getcwd(), os.environ["COLOUR"]

    for given, expected in (
        ({}, (str(tmp_path / "apart"), "the worker's")),
        ({"cwd": tmp_path, "env": {"COLOUR": "given"}}, (str(tmp_path), "given")),
    ):
        assert result(bare.executor(**given).submit(surroundings)) == expected
        job = bare.client.submit(shell='pwd -P; echo "$COLOUR"', **given)
        assert job.wait(PATIENCE_SECONDS) == "succeeded"
        assert tuple(job.logs().decode().splitlines()) == expected


def test_a_call_is_not_sent_to_a_worker_with_another_python(bare, tmp_path, monkeypatch):
    _add_worker_with_its_own_files(bare, tmp_path / "apart")
    monkeypatch.setattr(pickling, "python_version", lambda: "3.99")
    future = bare.executor().submit(os.getenv, "TASKYARD_WORKER")
    assert reasons(future) == ["python-version"]
    assert "3.99" in bare.rig.cli("why", future.task).stdout
    bare.rig.add_worker("beside", "--cpus", 1, "--gpus", "none")
    assert result(future) == "beside"
