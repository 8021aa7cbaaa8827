import pytest

from tests.core.calling import call, close, holders, obey, open_context, warm


@pytest.fixture
def parent(desk):
    desk.add_worker("a", cpus=2, mem="10G", gpus=2)
    job = desk.submit(cpus=2)
    desk.start()
    return job


def test_a_task_lends_its_cpus_to_its_own_calls_alone(desk, parent):
    stranger, inner = call(desk, priority="high"), call(desk, 5, parent=parent)
    assert (desk.slots(stranger), desk.slots(inner)) == ({}, {"a": 2})
    assert desk.slots(call(desk, parent=parent)) == {}
    assert desk.cluster.ledger.workers["a"].capacity.use.cpus == 2000


def test_a_borrower_lends_in_turn_and_loans_survive_a_restart(desk, parent):
    inner = call(desk, 2, parent=parent)
    innermost = call(desk, 3, parent=inner)
    desk.start()
    desk.restart()
    desk.rejoin("a", running=[key for _, key in desk.attempts()])
    assert (desk.slots(inner), desk.slots(innermost)) == ({"a": 2}, {"a": 1})
    desk.finish_all(innermost)
    assert desk.counts(innermost) == {"succeeded": 3}


def test_nothing_is_lent_once_the_lender_has_ended(desk, parent):
    stranger, inner = desk.submit(cpus=2, priority="high"), call(desk, 5, parent=parent, time="1h")
    desk.start()
    desk.pass_time(1)
    desk.finish(parent)
    desk.finish_all(inner)
    assert (desk.slots(stranger), desk.counts(inner)) == ({"a": 1}, {"succeeded": 2, "waiting": 3})


@pytest.mark.parametrize(
    ("settings", "options", "slots"),
    [
        ({"max_tasks_per_worker": 1}, {}, 2),
        ({"queues.default.max_cpus": 2}, {}, 2),
        ({"queues.default.max_gpus": 1}, {"gpus": 1}, 1),
        ({}, {"max_running": 1}, 1),
        ({}, {"mem": "6G"}, 1),
        ({}, {"cpus": 3}, 0),
        ({}, {"avoid": ["a"]}, 0),
    ],
)
def test_a_loan_covers_cpus_and_nothing_else(desk, parent, settings, options, slots):
    desk.configure(settings)
    assert desk.slots(call(desk, 5, parent=parent, **options)).get("a", 0) == slots


def test_borrowers_load_the_context_that_they_need_within_max_replicas(desk, parent):
    model = open_context(desk, max_replicas=1, gpus=1)
    inner = warm(desk, model, 4, parent=parent)
    assert (desk.counts(inner), desk.counts(model)) == ({"succeeded": 4}, {"running": 1})


def test_an_idle_replica_gives_way_to_a_borrower(desk, parent):
    warm(desk, open_context(desk, mem="8G"), parent=parent)
    other = open_context(desk, mem="8G")
    inner = call(desk, 1, other, parent=parent)
    obey(desk)
    assert (desk.slots(inner), holders(desk, other)) == ({"a": 1}, ["a"])


@pytest.mark.parametrize("cpus", [1, 4])
def test_a_call_that_holds_the_only_replica_gets_one_more_for_its_own_calls_alone(desk, cpus):
    desk.add_worker("a", cpus=cpus)
    model = open_context(desk, max_replicas=1)
    outer = call(desk, 3, model)
    desk.start()
    inner = warm(desk, model, 4, parent=outer)
    assert (desk.counts(inner), desk.slots(outer)) == ({"succeeded": 4}, {"a": 1})
    assert obey(desk) == []
    close(desk, inner)
    assert (obey(desk), desk.cluster.jobs[model].tasks.size) == (["it was one more than max_replicas"], 2)
