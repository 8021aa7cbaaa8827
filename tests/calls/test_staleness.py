"""A runner lives long, and no call may get what it kept from an earlier one."""

import os
import shutil
from pathlib import Path

import pytest

from tests.calls.bench import result
from tests.contexts.programs import Program, run


def test_each_call_has_a_scripts_class_as_it_was_at_submission(shared):
    source = """
        class Settings:
            rate = 0
        TABLE = list(range(3000))
        def train():
            return Settings.rate + TABLE[0]
        with taskyard.Executor(1) as pool:
            tell(*[pool.submit(train).result() for Settings.rate in (1, 2, 1, 3, 2)])
    """
    assert run(shared.rig, source) == [1, 2, 1, 3, 2]


def test_a_result_is_of_the_scripts_own_class_and_leaves_that_alone(shared):
    source = """
        import enum
        SCALE, subclasses, Colour = 1, [], enum.Enum("Colour", "RED")
        class Base:
            def __init_subclass__(cls):
                subclasses.append(cls.__name__)
        class Point(Base):
            rate = 1
            def scale(self):
                return SCALE
        with taskyard.Executor(1, detach=True) as pool:
            pool.submit(Point).result()
            (job,) = pool.jobs
            assert pool.submit(Colour, 1).result() is Colour.RED
        SCALE = Point.rate = 2
        point = taskyard.Client().job(job).results()[0]
        tell(type(point) is Point, Point.rate, point.scale(), subclasses)
    """
    assert run(shared.rig, source) == [True, 2, 2, ["Point"]]


def test_classes_with_the_same_definition_stay_apart(shared):
    def define():
        return type("Twin", (), {})

    pool, twins = shared.executor(1), [define(), define()]
    assert [type(result(pool.submit(twin))) for twin in twins] == twins
    assert result(pool.submit(lambda first, second: first is not second, *twins))


@pytest.mark.parametrize("size", [3, 3000])
def test_no_call_sees_what_another_did_to_its_closure(shared, size):
    numbers = list(range(size))
    assert list(shared.executor(1).map(lambda _: numbers.pop(), range(4))) == [size - 1] * 4


def test_a_module_that_is_replaced_by_an_older_file_is_imported_again(shared):
    source = """
        import recipe
        with taskyard.Executor() as pool:
            tell(pool.submit(lambda _: recipe.VERSION, taskyard.context(max_replicas=1)(int)()).result())
    """
    Path("recipe.py").write_text("VERSION = 'first'")
    Path("backup").write_text("VERSION = 'restored'")
    os.utime("backup", (1e9, 1e9))
    assert run(shared.rig, source) == ["first"]
    os.replace("backup", "recipe.py")
    assert run(shared.rig, source) == ["restored"]


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename("aside")], ids=["deleted", "renamed"])
def test_a_call_runs_in_the_directory_that_has_the_name_or_fails_with_the_reason(shared, tmp_path, remove):
    folder = tmp_path / "out"
    (folder / "old").mkdir(parents=True)
    pool = shared.executor(1, cwd=folder)
    assert result(pool.submit(os.listdir)) == ["old"]
    remove(folder)
    (folder / "new").mkdir(parents=True)
    assert result(pool.submit(os.listdir)) == ["new"]
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="cannot enter the call's directory"):
        result(pool.submit(os.listdir))
    folder.mkdir()
    assert result(pool.submit(os.listdir)) == []


def test_the_next_call_has_the_umask_of_its_submission(shared):
    os.umask(umask := os.umask(0o077))
    assert list(shared.executor(1).map(os.umask, [0o027, 0o007, 0o027])) == [umask] * 3


MODULE = """
import os, taskyard
def same(value):
    return value
with open("imports", "a") as file:
    file.write("x")
assert os.path.getsize("imports") < 4, "the test's own bound"
pool = taskyard.Executor()
"""


@pytest.mark.parametrize(
    "line", ["pool.submit(same, 1).result()", "taskyard.Client().deploy(taskyard.context(same)(1), timeout=30)"]
)
def test_a_module_that_submits_its_own_function_as_it_is_imported_is_told_the_remedy(shared, line):
    Path("eager.py").write_text(MODULE + line)
    source = """
        try:
            import eager
        except RuntimeError as error:
            tell(str(error))
    """
    assert 'if __name__ == "__main__":' in run(shared.rig, source)[0]
    assert Path("imports").read_text() == "xx"


def test_a_module_may_make_an_executor_as_it_is_imported(shared):
    Path("patient.py").write_text(MODULE)
    assert run(shared.rig, "import patient; tell(patient.pool.submit(patient.same, 1).result())") == [1]


def test_clients_with_the_same_surroundings_do_not_share_a_runner(shared):
    source = """
        pool = taskyard.Executor(1)
        tell(pool.submit(os.getpid).result())
        pause()
        tell(pool.submit(os.getpid).result())
    """
    with Program(shared.rig, source) as first:
        runner = first.told()
        with Program(shared.rig, source) as second:
            assert second.told() != runner
        first.resume()
        assert first.told() == runner
