"""A replica ends with the last client that uses it, unless it was deployed."""

from contextlib import ExitStack

import pytest

from tests.contexts.programs import Program, await_replicas, run
from tests.rig import is_alive, kill, until

READS_WEIGHTS = """
    @taskyard.context(max_replicas=1)
    def model():
        with open("weights") as file:
            return {"weights": file.read(), "pid": os.getpid()}

    with taskyard.Executor() as pool:
        tell(*pool.submit(dict.copy, model()).result().values())
    pause()
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_script_that_is_run_again_loads_its_context_again(yard, ending):
    (yard.dir / "weights").write_text("old")
    with Program(yard, READS_WEIGHTS) as first:
        weights, replica = first.told()
        if ending == "kill":
            kill(first.process.pid)
            first.process.returncode = 0
    (yard.dir / "weights").write_text("new")
    assert (weights, run(yard, READS_WEIGHTS)[0]) == ("old", "new")
    if ending == "exit":
        until(lambda: not is_alive(replica), "the first replica to end", seconds=10)


def test_a_replica_stays_while_another_client_uses_it_but_a_deployment_ends_with_its_own(yard):
    (yard.dir / "weights").write_text("same")
    source = READS_WEIGHTS.replace(
        "    with taskyard", "    if sys.argv[1:]: taskyard.Client().deploy(model())\n    with taskyard"
    )
    with ExitStack() as user:
        with Program(yard, source, "deploy") as deployer:
            deployed = deployer.told()  # until then, a program with other arguments would load its own
            assert user.enter_context(Program(yard, source)).told() == deployed
        assert [(context.deployed, len(context.replicas)) for context in yard.client.contexts()] == [(0, 1)]
    await_replicas(yard)


def test_detached_calls_keep_their_context_after_their_client_has_ended(yard):
    source = """
        def wait(held):
            while not os.path.exists("go"):
                time.sleep(0.01)
            return held["pid"]
        model, pool = taskyard.context(max_replicas=1)(load), taskyard.Executor(detach=True)
        futures = [pool.submit(wait, model("a")) for _ in range(3)]
        while not futures[0].running():
            time.sleep(0.01)
        tell(*pool.jobs)
    """
    (job,) = run(yard, source)
    (yard.dir / "go").touch()
    assert yard.client.job(job).results(60) == [int(pid) for pid in yard.lines("loads")] * 3
    await_replicas(yard)


def test_a_replica_that_is_retired_flushes_its_files_and_runs_its_exit_handlers(yard):
    source = """
        import atexit

        @taskyard.context(keep="0s")
        def journal():
            atexit.register(note, "exits", "ran")
            return open("journal", "w")

        with taskyard.Executor() as pool:
            tell(pool.submit(lambda file: file.write("entry"), journal()).result())
    """
    run(yard, source)
    until(lambda: yard.worker().replicas == 0)
    assert (yard.lines("journal"), yard.lines("exits")) == (["entry"], ["ran"])
