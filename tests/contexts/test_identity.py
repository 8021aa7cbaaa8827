"""Which clients mean the same context, and whose it is."""

import pytest

import taskyard
from taskyard.client.calls import contexts
from taskyard.core.lifecycle import intake
from taskyard.model.errors import NotFound
from taskyard.server.api import submitting
from tests.contexts.programs import Program, replicas, run
from tests.core.desk import Desk

WITH_CLASSES = """
    import dataclasses, enum, typing
    T, Mode = typing.TypeVar("T"), enum.Enum("Mode", "FAST")

    @dataclasses.dataclass
    class Model(typing.Generic[T]):
        mode: T

    @taskyard.context(max_replicas=1)
    def model():
        note("loads", os.getpid())
        return Model(Mode.FAST)

    if sys.argv[1] == "call":
        with taskyard.Executor() as pool:
            pool.submit(id, Model(None)).result()
            held, is_model = pool.submit(lambda held: (held, isinstance(held, Model)), model()).result()
            tell(held == Model(Mode.FAST), is_model)
    elif sys.argv[1] == "deploy":
        tell(taskyard.Client().deploy(model(), detach=True).deployed)
    else:
        tell(taskyard.Client().undeploy(model()))
"""


def test_clients_share_a_context_that_uses_their_scripts_classes(yard):
    assert run(yard, WITH_CLASSES, "deploy") == [1]
    assert run(yard, WITH_CLASSES, "call") == [True, True]
    run(yard, WITH_CLASSES, "undeploy")
    assert [context.deployed for context in yard.client.contexts()] == [0]
    assert len(yard.lines("loads")) == 1


def test_undeploy_of_what_is_not_deployed_raises_and_changes_nothing(yard):
    run(yard, WITH_CLASSES, "deploy")
    with pytest.raises(NotFound, match=r"int\(\) is not deployed"):
        yard.client.undeploy(taskyard.context(int)())
    assert [context.deployed for context in yard.client.contexts()] == [1]


def test_a_forked_child_that_submits_and_exits_leaves_its_parents_deployment(yard):
    source = """
        model, pool = taskyard.context(keep="0s", max_replicas=1)(load), taskyard.Executor()
        taskyard.Client().deploy(model("a"))
        tell(pool.submit(field, model("a"), "pid").result())
        if not os.fork():
            tell(pool.submit(field, model("a"), "pid").result())
            sys.exit()
        assert os.wait()[1] == 0
        tell(pool.submit(field, model("a"), "pid").result())
        pause()
    """
    with Program(yard, source) as program:
        assert program.told() == program.told() == program.told()
        assert [context.deployed for context in yard.client.contexts()] == [1]
        assert len(replicas(yard)) == len(yard.lines("loads")) == 1


def test_a_context_is_never_shared_with_another_user():
    spec, _ = contexts.replica_spec([taskyard.context(int)()])
    cluster = Desk().cluster
    jobs = [intake.submit(cluster, spec, submitting.prepare(spec, user, None).config) for user in ("ada", "ada", "bob")]
    assert jobs[0] is jobs[1] is not jobs[2]


def test_equal_arguments_name_one_context_whether_or_not_they_are_one_string():
    word, other, load = "a word", " ".join(["a", "word"]), taskyard.context(max)
    assert load([word], word, key=1).key == load([word], other, key=1).key
    different = [load(word, "b"), load("b", word), load(word.encode(), "b"), load([word], "b"), load(word, "b", "b")]
    assert len({each.key for each in different}) == len(different)


BY_CONFIGURATION = """
    import config

    @taskyard.context
    def model():
        note("loads", config.MODEL)
        return config.MODEL

    answers = []
    for config.MODEL in ("small", "small", "large"):
        with taskyard.Executor() as pool:
            answers.append(pool.submit(str, model()).result())
    tell(*answers)
"""


def test_a_loader_that_reads_a_variable_of_a_module_loads_again_when_that_changes(yard):
    (yard.dir / "config.py").write_text("MODEL = None")
    assert run(yard, BY_CONFIGURATION) == ["small", "small", "large"]
    assert yard.lines("loads") == ["small", "large"]


def test_two_runs_of_a_program_share_a_context_when_their_module_variables_agree(yard):
    (yard.dir / "config.py").write_text("MODEL = 'small'")
    source = """
        import config
        config.a = config.b = config.c = config.d = config.e = config.f = 1
        with taskyard.Executor() as pool:
            tell(pool.submit(field, taskyard.context(max_replicas=1)(load)("a"), "pid").result())
        pause()
    """
    with Program(yard, source) as first:
        replica = first.told()
        with Program(yard, source) as second:
            assert second.told() == replica
