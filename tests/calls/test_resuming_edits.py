"""Edits outside a call's function and arguments that change its result, and so must make a resumable call new."""

import py_compile
import subprocess
import sys

import pytest

from taskyard.client.calls.resuming import packages

PROGRAM = """
import os, sys, taskyard
OPTIONS = {{}}
{body}
if __name__ == "__main__":
    with taskyard.Executor(1, resume={name!r}, **OPTIONS) as pool:
        future = pool.submit(call, *globals().get("ARGUMENTS", ()))
        print(future.task, future.result())
"""
LAZY = "def call():\n    import library\n    return library.get()"
# By name, the body of the script and the project's other files. Each has the edited number in place of #.
EDITS = {
    "seed": ("import numpy\nnumpy.random.seed(#)\ndef call(): return numpy.random.rand()", {}),
    "setting": ("import decimal\ndecimal.getcontext().prec = #\ndef call(): return decimal.Decimal(1) / 3", {}),
    "cwd": ("OPTIONS = {'cwd': 'data#'}\ncall = os.getcwd", {"data#/file": ""}),
    "variable in a helper": ("def get(name): return os.environ[name]\ndef call(): return get('RATE')", {}),
    "variable as an argument": ("call, ARGUMENTS = os.path.expandvars, ['$RATE/train']", {}),
    "variable in a late import": (LAZY, {"library.py": "import os\ndef get(): return os.getenv('RATE')"}),
    "variable that is assigned": ("os.environ['SIZE'] = '#'\ndef call(): return os.getenv('size'.upper())", {}),
    "order of the path": (
        f"sys.path[:0] = ['a', 'b'] if # == 1 else ['b', 'a']\n{LAZY}",
        {"a/library.py": "def get(): return 1", "b/library.py": "def get(): return 2"},
    ),
    "folder that is no package": (
        "def call():\n    from src import library\n    return library.NUMBER",
        {"src/library.py": "NUMBER = #"},
    ),
    "module that imports the script": (
        "import library\ndef own(): return #\ncall = library.get",
        {"library.py": "def get():\n    import main\n    return main.own()"},
    ),
    "compiled module": ("import library\ncall = library.get", {"library.pyc": "def get(): return #"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_makes_the_call_new_and_no_edit_does_not(shared, tmp_path, name):
    body, files = EDITS[name]

    def run(number):
        for path, text in (files | {"main.py": PROGRAM.format(body=body, name=name)}).items():
            (file := tmp_path / path.replace("#", number)).parent.mkdir(exist_ok=True)
            file.write_text(text.replace("#", number))
            if file.suffix == ".pyc":
                py_compile.compile(
                    file, file, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH
                )
        command, environment = [sys.executable, "-B", "main.py"], shared.rig.env | {"RATE": number}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=120).split()

    first = run("1")
    assert run("2")[1] != first[1]
    assert run("1") == first


@pytest.mark.slow
def test_an_upgrade_makes_new_only_the_calls_that_use_the_package(shared, tmp_path):
    site = tmp_path / "site-packages"
    program = f"""
        import sys; sys.path.append({str(site)!r})
        import taskyard, outer, other
        def by_global(): return outer.get()
        def by_import(): import outer; return outer.get()
        def unrelated(): return other.get()
        with taskyard.Executor(1, resume="upgrade") as pool:
            futures = [pool.submit(call) for call in (outer.get, by_global, by_import, unrelated)]
            futures.append(pool.submit(id, [outer.Thing()]))
            print(*(future.task for future in futures if future.result()))
    """

    def install(name, version, requires=""):
        (about := site / f"{name}.dist-info").mkdir(parents=True, exist_ok=True)
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
        (about / "top_level.txt").write_text(name)
        (site / f"{name}.py").write_text("def get(): return 1\nclass Thing: pass")

    install("outer", 1, "Requires-Dist: inner>=1\nRequires-Dist: other; extra == 'all'"), install("other", 1)
    install("inner", 1)
    first = shared.run(program)[0].split()
    install("inner", 2)
    second = shared.run(program)[0].split()
    assert [old == new for old, new in zip(first, second, strict=True)] == [False, False, False, True, False]
    install("other", 2)
    third = shared.run(program)[0].split()
    assert [old == new for old, new in zip(second, third, strict=True)] == [True, True, True, False, True]


def test_the_imports_of_a_projects_module_are_found():
    source = b"import a.b as c, d\nfrom e.f import g\ndef h():\n    if 1: import i"
    assert packages.imported_by(source) >= {"a", "d", "e", "i"}


@pytest.mark.slow
def test_importing_a_library_or_using_it_changes_no_setting():
    program = """
import decimal, numpy, pandas, sklearn
from taskyard.inheritance.settings import changed_settings
decimal.Decimal(1) / 3
print(*changed_settings(), end=";")
sklearn.set_config(transform_output="pandas"), pandas.set_option("display.width", 5), numpy.seterr(all="raise")
print(*changed_settings())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == ";numpy pandas sklearn\n"


def test_a_waiting_call_is_not_joined_once_its_options_have_been_corrected(shared):
    program = """
        import os, taskyard
        pool = taskyard.Executor(resume="corrected", labels=LABELS)
        futures = [pool.submit(abs, -1), pool.options(labels={}).submit(os.getpid)]
        print(futures[1].result(), futures[0].task if LABELS else futures[0].result(), flush=True)
        os._exit(0)
    """
    (first,) = shared.run(program.replace("LABELS", "{'place': 'nowhere'}"))
    (second,) = shared.run(program.replace("LABELS", "{}"))
    assert second.split() == [first.split()[0], "1"]
    assert shared.client.wait(first.split()[1], timeout=0).counts == {"cancelled": 1}
