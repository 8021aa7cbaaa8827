"""Python calls import the project's own modules as they were when their job was opened."""

import shutil

import pytest

from taskyard.model.code.record import MOST_MODULE_FOLDERS
from tests.code.projects import PYTHON, printed
from tests.contexts.programs import run

PACKAGES = dict.fromkeys(
    ["model.py", "pkg/__init__.py", "pkg/lazy.py", "loose/deep/part.py"], "def name(): return 'first'\n"
)
EDITED_MIDWAY = """
    import model, shutil
    def names(_):
        import loose.deep.part, pkg.lazy, model
        return [model.name(), pkg.lazy.name(), loose.deep.part.name()]
    gate = taskyard.Client().submit(["true"], hold=True)
    with taskyard.Executor(on=sys.argv[1], after=gate, max_tasks_per_child=1) as pool:
        results = pool.map(names, range(2))
        note("model.py", "def name(): return 'second'")
        note("loose/deep/part.py", "def name(): return 'second'")
        os.rename("pkg", "aside")
        gate.release()
        results = list(results)
        os.rename("aside", "pkg")
        tell(results, list(pool.map(names, range(1))))
"""


@pytest.mark.parametrize("worker", ["here", "far"])
def test_an_edit_reaches_only_later_jobs(project, worker):
    project.write(PACKAGES)
    assert run(project.rig, EDITED_MIDWAY, worker) == [[["first"] * 3] * 2, [["second", "first", "second"]]]


@pytest.mark.parametrize("worker", ["here", "far"])
def test_that_holds_outside_git_for_modules_and_packages_beside_the_script(project, worker):
    project.write(PACKAGES)
    shutil.rmtree(project.root / ".git")
    source = EDITED_MIDWAY.replace("import model, shutil", "import model, loose.deep.part")
    assert run(project.rig, source, worker) == [[["first"] * 3] * 2, [["second", "first", "second"]]]


@pytest.mark.parametrize("worker", ["here", "far"])
def test_that_holds_for_a_package_that_is_a_link_out_of_the_project(project, worker):
    project.write({f"../common/{name}.py": "NAME = 'first'\n" for name in ("__init__", "lazy")})
    (project.root / "common").symlink_to("../common")
    (project.root / "common/again").symlink_to(".")
    source = """
        def names():
            import common.lazy
            return [common.NAME, common.lazy.NAME]
        gate = taskyard.Client().submit(["true"], hold=True)
        with taskyard.Executor(on=sys.argv[1], after=gate) as pool:
            future = pool.submit(names)
            note("common/__init__.py", "NAME = 'second'")
            note("common/lazy.py", "NAME = 'second'")
            gate.release()
            tell(*future.result())
    """
    assert run(project.rig, source, worker) == ["first", "first"]


def test_modules_keep_their_paths_and_calls_their_directory(project):
    project.write({"data/in": "data", "work.py": "import os\ndef where():\n    return [__file__, os.getcwd()]\n"})
    source = """
        import work
        with taskyard.Executor(on="here") as pool:
            first = pool.submit(os.getpid).result()
            note("output.txt", "is no reason for a new runner")
            tell(*pool.submit(work.where).result(), list(pool.map(lambda _: os.getpid(), [1])) == [first])
    """
    assert run(project.rig, source) == [f"{project.root}/work.py", str(project.root), True]


def test_snapshot_false_imports_the_files_as_they_are(project):
    source = """
        def name():
            import model
            return model.NAME
        gate = taskyard.Client().submit(["true"], hold=True)
        with taskyard.Executor(on="here", after=gate, snapshot=False) as pool:
            future = pool.submit(name)
            note("model.py", "NAME = 'second'")
            gate.release()
            tell(future.result())
    """
    assert run(project.rig, source) == ["second"]


@pytest.mark.parametrize(("worker", "snapshot"), [("here", True), ("far", None)])
def test_calls_read_the_snapshots_files_and_what_they_write_comes_back(project, worker, snapshot):
    project.write({"config.txt": "first"})
    source = f"""
        def work(number):
            os.makedirs("out", exist_ok=True)
            note(f"out/{{number}}", open("config.txt").read())
        with taskyard.Executor(on={worker!r}, snapshot={snapshot}) as pool:
            results = pool.map(work, range(50))
            note("config.txt", " edited")
            list(results)
        tell(len(os.listdir("out")), open("out/49").read())
    """
    assert run(project.rig, source) == [50, "first\n"]


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["here", "far"])
def test_a_context_is_loaded_again_only_after_an_edit_of_its_modules(project, worker):
    project.rig.client.drain(other := "far" if worker == "here" else "here")
    source = """
        def loader():
            import model
            return [model.NAME, os.getpid()]
        context = taskyard.context(max_replicas=1)(loader)()
        if sys.argv[1:]:
            taskyard.Client().deploy(context, detach=True)
        with taskyard.Executor() as pool:
            tell(*pool.submit(lambda held: held, context).result())
    """
    try:
        first = run(project.rig, source, "deploy")
        project.write({"notes.txt": "is no module"})
        assert run(project.rig, source) == first
        project.name_model("second")
        assert run(project.rig, source)[0] == "second"
    finally:
        project.rig.client.resume(other)


def test_a_retry_of_detached_calls_takes_the_present_modules(project):
    project.write({"work.py": "def check():\n    raise ValueError\n"})
    source = """
        import work
        with taskyard.Executor(on="here", detach=True) as pool:
            pool.submit(work.check)
            tell(*pool.jobs)
    """
    job = project.client.job(run(project.rig, source)[0])
    project.write({"work.py": "def check():\n    return 'fixed'\n"})
    for same_code, state in ((True, "failed"), (False, "succeeded")):
        job.wait()
        job.retry(same_code=same_code)
        assert job.wait() == state


def test_a_nested_call_on_a_worker_without_the_files_has_the_same_modules(project):
    shutil.rmtree(project.root / ".git")
    project.write({"work.py": "def inner():\n    return 'stored'\n"})
    source = """
        def outer():
            import work
            with taskyard.Executor(on="far") as pool:
                return pool.submit(work.inner).result()
        tell(taskyard.Executor(on="far").submit(outer).result())
    """
    assert run(project.rig, source) == ["stored"]


def test_the_digest_of_the_modules_is_the_same_for_each_run_of_a_snapshot(project):
    project.write({"digest.py": "from taskyard.client.code import modules\nprint(modules.capture().digest)\n"})
    first, second = (project.submit([PYTHON, "digest.py"], snapshot=True) for _ in range(2))
    project.name_model("second")
    assert printed(first) == printed(second) != printed(project.submit([PYTHON, "digest.py"], snapshot=True))


@pytest.mark.slow
def test_a_served_function_has_its_modules_on_a_worker_without_the_files(project):
    shutil.rmtree(project.root / ".git")
    project.write({"work.py": "def answer(held, request):\n    return held\n"})
    source = """
        import work
        client = taskyard.Client()
        client.drain("here")
        try:
            tell(client.serve(work.answer, taskyard.context(int)(), name="stored").name)
        finally:
            client.resume("here")
    """
    assert run(project.rig, source) == ["stored"]


def test_a_worker_with_the_files_imports_from_a_folder_past_the_limit(project):
    project.write({f"../folder{at}/part{at}.py": f"def at(): return {at}" for at in range(MOST_MODULE_FOLDERS)})
    source = f"""
        sys.path += [os.path.abspath(f"../folder{{at}}") for at in range({MOST_MODULE_FOLDERS})]
        import part0, part{MOST_MODULE_FOLDERS - 1} as last  # the script's own folder counts too
        with taskyard.Executor(on="here") as pool:
            tell(pool.submit(part0.at).result(), pool.submit(last.at).result())
    """
    assert run(project.rig, source) == [0, MOST_MODULE_FOLDERS - 1]
