"""Drains of workers and of whole machines, and who may undo them."""

import pytest

from taskyard.core.scheduler import events
from taskyard.model.access import Caller, Role
from taskyard.model.errors import Forbidden, TaskyardError
from taskyard.model.messages import wire
from taskyard.model.records import WorkerOwnership
from taskyard.model.resources import Load, Offer

ADMIN, ANN, BOB = Caller(user="root", role=Role.ADMIN), *(Caller(user=u, role=Role.USER) for u in ("ann", "bob"))


def attach(desk, name, user):
    offer = Offer(name=name, host="box", capacity="box", cpus=4000, mem_bytes=2**30, max_tasks=100)
    fields = {"journal_id": name, "journal_whole": True, "boot_id": "first", "store_id": None}
    hello = wire.Hello(offer=offer, load=Load(10, 2**40), running=[], ended=[], **fields)
    desk.handle(events.WorkerHello(hello, wire.Welcome("store"), WorkerOwnership(user=user)))


def ask(desk, caller, name, *, draining, reason=""):
    return desk.handle(events.AskDraining(name, draining, caller, reason, is_machine=name == "box"))


def states(desk):
    return {each.name: each.state for each in desk.scheduler.workers.views("")}


@pytest.fixture(autouse=True)
def two_accounts(desk):
    attach(desk, "a", "ann")
    attach(desk, "b", "bob")


def test_an_admins_drain_of_a_machine_holds_for_every_worker_there_now_and_later(desk):
    running = desk.submit(user="ann")
    ask(desk, BOB, "b", draining=True)
    assert ask(desk, ADMIN, "box", draining=True, reason="new driver") == ["a", "b"]
    assert states(desk) == {"a": "draining", "b": "drained"}
    desk.finish(running)
    desk.report("a", gone=True)
    desk.restart()
    for name, user in (("a", "ann"), ("another", "ann"), ("b", "bob")):
        attach(desk, name, user)
    job = desk.submit(user="ann")
    assert not desk.running()
    remedy = desk.why(job).reasons[0].remedy
    assert "drained by root (new driver). An admin can give it work again with `taskyard resume box`" in remedy
    for name in ("a", "box"):
        with pytest.raises(Forbidden, match="Only an admin"):
            ask(desk, ANN, name, draining=False)
    with pytest.raises(TaskyardError, match="all of machine box"):
        ask(desk, ADMIN, "a", draining=False)
    ask(desk, ADMIN, "box", draining=False)
    assert states(desk) == {"a": "ready", "another": "ready", "b": "drained"}
    assert desk.running() == {job}


def test_a_user_cannot_get_around_an_admins_drain_of_their_worker(desk):
    ask(desk, ADMIN, "a", draining=True)
    ask(desk, ANN, "a", draining=True, reason="mine now")
    desk.report("a", gone=True)
    with pytest.raises(Forbidden):
        desk.handle(events.ForgetWorker("a", ANN))
    attach(desk, "a", "ann")
    attach(desk, "another", "ann")
    attach(desk, "c", "bob")
    for name in ("a", "another"):
        with pytest.raises(Forbidden):
            ask(desk, ANN, name, draining=False)
    assert states(desk) == {"a": "drained", "another": "drained", "b": "ready", "c": "ready"}
    ask(desk, ADMIN, "box", draining=False)
    assert set(states(desk).values()) == {"ready"}


def test_a_user_drains_only_their_own_part_of_a_machine(desk):
    assert ask(desk, ANN, "box", draining=True) == ["a"]
    assert states(desk) == {"a": "drained", "b": "ready"}
    with pytest.raises(Forbidden, match="no worker of your own"):
        ask(desk, Caller(user="cat", role=Role.USER), "box", draining=True)
    ask(desk, ANN, "box", draining=False)
    assert states(desk)["a"] == "ready"
