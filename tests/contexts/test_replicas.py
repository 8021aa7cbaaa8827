import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.contexts.programs import Program, await_replicas, replicas, run
from tests.rig import is_alive, kill, until

ONE_CALL = """
    model = taskyard.context(mem="100M", max_replicas=1)(load)
    with taskyard.Executor() as pool:
        tell(pool.submit(field, model(sys.argv[1]), "pid").result())
    pause()
"""


def test_a_context_is_loaded_once_in_each_runner_and_is_listed_with_its_holders(yard):
    yard.add_worker("x", "--cpus", 2, "--gpus", "none")
    source = """
        model = taskyard.context(mem="100M", max_replicas=2)(load)
        with taskyard.Executor() as pool:
            tell(*set(pool.map(field, [model("mini")] * 500, ["pid"] * 500)))
        pause()
    """
    with Program(yard, source) as program:
        assert sorted(map(str, program.told())) == sorted(yard.lines("loads"))
        await_replicas(yard, ("w", "idle"), ("x", "idle"))
        held = [(w["replicas"], w["running"], w["cpus_used"], w["mem_used"]) for w in yard.json("workers")]
        assert held == [(1, 0, 0, 100 * 2**20)] * 2
        rows = [line.split() for line in yard.cli("contexts").stdout.splitlines()[1:]]
    assert [(row[1], *row[-2:]) for row in rows] == [("load('mini')", name, "idle") for name in "wx"]


@pytest.mark.slow
def test_a_second_client_shares_a_context_unless_arguments_environment_or_code_differ(yard):
    with ExitStack() as clients:

        def replica_of(source, argument, **options):
            return clients.enter_context(Program(yard, source, argument, **options)).told()

        first = replica_of(ONE_CALL, "a")
        assert replica_of(ONE_CALL, "a", env={"SHLVL": "9"}) == first
        replica_of(ONE_CALL, "b")
        replica_of(ONE_CALL, "a", env={"PRECISION": "half"})
        replica_of(ONE_CALL.replace("(load)", "(lambda name: load(name))"), "a")
        assert len(yard.lines("loads")) == len(yard.client.contexts()) == 4


def test_a_replica_ends_after_keep_and_its_context_reads_as_open(yard):
    with Program(yard, ONE_CALL.replace("max_replicas=1", "keep='1s'"), "a") as program:
        (pid,) = program.told()
        until(lambda: not is_alive(pid) and yard.worker().mem_used == 0)
    assert yard.cli("ls").stdout.splitlines()[1].split()[1:3] == ["load", "open"]
    assert "holding a context" in yard.cli("show", 1).stdout


@pytest.mark.slow
def test_an_unused_context_is_closed_and_its_values_are_freed(yard):
    run(yard, ONE_CALL.replace("max_replicas=1", "keep='1s'"), "a")
    blobs = Path(yard.home.store, "blobs")
    assert any(blobs.iterdir())
    until(lambda: not yard.client.contexts(), seconds=90)
    until(lambda: not any(blobs.iterdir()), "its values to be freed")
    assert yard.client.job(1).state == "succeeded"


def test_an_idle_replica_ends_before_a_task_that_needs_its_resources_starts(yard):
    with Program(yard, ONE_CALL, "a") as program:
        (pid,) = program.told()
        job = yard.submit(["sh", "-c", f"! kill -0 {pid}"], mem=f"{yard.worker().mem}B")
        assert job.wait(60) == "succeeded"


DEPLOY = """
    model, client = taskyard.context(keep="0s", max_replicas=2)(load), taskyard.Client()
    if sys.argv[1] == "undeploy":
        tell(client.undeploy(model("a")))
    else:
        view = client.deploy(model("a"), replicas=int(sys.argv[2]), detach=sys.argv[1] == "detach")
        tell(len(open("loads").readlines()))
        pause()
"""


@pytest.mark.parametrize("ending", ["exit", pytest.param("kill", marks=pytest.mark.slow)])
def test_deploy_returns_once_loaded_and_ends_with_its_client(yard, ending):
    with Program(yard, DEPLOY + "        os.kill(os.getpid(), 9)\n" * (ending == "kill"), "own", "2") as program:
        assert program.told() == [2]
        assert replicas(yard) == [("w", "idle")] * 2
        program.resume()
        assert program.process.wait(60) == (-9 if ending == "kill" else 0)
        program.process.returncode = 0
    await_replicas(yard)


def test_a_detached_deployment_outlasts_clients_and_a_restart_until_undeploy(yard):
    run(yard, DEPLOY, "detach", "1")
    run(yard, DEPLOY, "own", "1")
    yard.cli("server", "restart")
    until(lambda: yard.worker().state == "ready")
    assert (replicas(yard), yard.client.contexts()[0].deployed, len(yard.lines("loads"))) == ([("w", "idle")], 1, 1)
    run(yard, DEPLOY, "undeploy")
    until(lambda: not is_alive(int(yard.lines("loads")[0])))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["runner", "agent", "worker", "silence"])
def test_a_context_is_loaded_again_when_its_holder_dies(yard, victim):
    source = """
        model = taskyard.context(max_replicas=1)(load)
        taskyard.Client().deploy(model("a"))
        with taskyard.Executor() as pool:
            for _ in range(2):
                tell(pool.submit(field, model("a"), "pid").result(60))
                pause()
    """
    yard.client.config({"unreachable_after": "4s"})
    with Program(yard, source) as program:
        (pid,), supervisor = program.told(), yard.worker().pid
        yard.add_worker("x", "--cpus", 1, "--gpus", "none")
        agent = yard.agent_pid(supervisor)
        if victim == "silence":
            psutil.Process(agent).send_signal(signal.SIGSTOP)
        for each in {"runner": [pid], "agent": [agent], "worker": [supervisor, agent], "silence": []}[victim]:
            with suppress(ProcessLookupError):  # an agent that has lost its supervisor soon leaves by itself
                kill(each)
        until(lambda: len(yard.lines("loads")) == 2, "a second load")
        program.resume()
        assert program.told() == [int(yard.lines("loads")[1])]


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [("raise KeyError('no weights')", "KeyError", "no weights"), ("os.kill(os.getpid(), 9)", "CallFailed", "not load")],
)
def test_a_load_that_fails_fails_its_calls_once_and_fails_deploy(yard, failure, kind, words):
    source = f"""
        @taskyard.context(max_replicas=1)
        def model():
            note("loads", 1)
            while not os.path.exists("go"):
                time.sleep(0.01)
            if not os.path.exists("mended"):
                {failure}
            return dict(answer=42)

        with taskyard.Executor() as pool:
            futures = [pool.submit(field, model(), "answer") for _ in range(20)]
            futures[-1].task
            note("go", 1)
            errors = [future.exception(60) for future in futures]
            tell(*{{type(error).__name__ for error in errors}}, str(errors[0]), len(open("loads").readlines()))
            try:
                taskyard.Client().deploy(model(), timeout=60)
            except Exception as error:
                tell(type(error).__name__)
            note("mended", 1)
            tell(pool.submit(field, model(), "answer").result(60))
    """
    with Program(yard, source) as program:
        found, message, loads = program.told()
        assert (found, words in message, loads) == (kind, True, 1), message
        assert (program.told(), program.told()) == ([kind], [42])


def test_calls_go_on_with_the_same_replica_after_the_server_is_killed(yard):
    source = """
        model = taskyard.context(max_replicas=1)(load)
        with taskyard.Executor() as pool:
            for _ in range(2):
                tell(*set(pool.map(field, [model("a")] * 50, ["pid"] * 50, timeout=60)))
                pause()
    """
    with Program(yard, source) as program:
        before = program.told()
        kill(yard.server_pid)
        program.resume()
        assert program.told() == before


def test_a_new_client_never_gets_a_module_as_it_was_before_an_edit(yard):
    source = """
        import weights
        model = taskyard.context(max_replicas=1)(weights.read)
        taskyard.Client().deploy(model(), detach=True)
        with taskyard.Executor() as pool:
            tell(pool.submit(str, model()).result(60))
    """
    for version in ("old", "newer"):
        (yard.dir / "weights.py").write_text(f"def read(): return {version!r}")
        assert run(yard, source) == [version]


def test_a_context_that_can_never_fit_warns_and_has_a_why(yard):
    source = """
        model = taskyard.context(gpus=1)(load)
        with taskyard.Executor() as pool:
            future = pool.submit(field, model("a"), "pid")
            why = future.why()
            tell(why.can_fit, why.reasons[0].code, future.cancel())
        try:
            taskyard.Client().deploy(model("b"), timeout=0.1)
        except TimeoutError:
            tell("timed out")
    """
    with Program(yard, source) as program:
        assert (program.told(), program.told()) == ([False, "too-big", True], ["timed out"])
    assert program.errors.count("no worker can ever fit it") == 2
