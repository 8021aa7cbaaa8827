"""Any user can attach a worker, so whatever numbers one sends must not upset the server or the ledger."""

import math
from contextlib import suppress

import msgspec
import pytest
from websockets.exceptions import ConnectionClosed

from taskyard.model.messages import wire
from taskyard.model.protocol import WORKER_PATH
from taskyard.model.resources import Gpu, Load
from taskyard.model.states import Cause
from tests.access.peers import hello, orders_until, receive, send, websocket


def oddities(value):
    """`value` again and again, each time with one of its numbers made odd."""
    if type(value) is int:
        yield from (-1, 0, 2**64 - 1)
    elif type(value) is float:
        yield from (-1.0, math.nan, math.inf)
    elif isinstance(value, dict):
        yield from (value | {key: odd} for key, part in value.items() for odd in oddities(part))
    elif isinstance(value, list | tuple):
        yield from ([*value[:at], odd, *value[at + 1 :]] for at, part in enumerate(value) for odd in oddities(part))


def conversation(name, assignment):
    key, load = (assignment, 0), Load(1.0, 2**40, {"g": 1})
    greeting = hello(name, load=load, lifetime_seconds=900.0, life_left_seconds=900.0)
    greeting.offer = msgspec.structs.replace(greeting.offer, gpus=(Gpu("0", "g", 1),), resources={"r": 1000})
    end = wire.Ended(key, Cause.EXITED, 1.0, 2.0, 0, 1, "", 1.0, 1.0, 1, (1, 0))
    started, output = wire.Started(key, 1.0), wire.Output(key, wire.STDOUT, 0, b"x")
    report = wire.Report(1, [started], [output], [end], [(assignment, [(1, 2)])], load, 0.1)
    return msgspec.to_builtins([greeting, report], builtin_types=[bytes])


@pytest.mark.slow
def test_no_number_in_a_message_costs_the_server_a_batch(site):
    alice, cases, tasks_given = site.user("alice"), len(list(oddities(conversation("w", 1)))), 0
    for case in range(cases):
        job = alice.submit(["true"], array="0-1", on=(name := f"w{case}"))
        greeting = list(oddities(conversation(name, 1)))[case][0]
        with websocket(alice.client.endpoint, WORKER_PATH) as link, suppress(ConnectionClosed):
            send(link, greeting)
            send(link, wire.Report(7))
            orders = orders_until(link, wire.Ack)
            send(link, wire.Report(8))
            orders += orders_until(link, wire.Ack)
            for assign in [order for order in orders if isinstance(order, wire.Assign)][:1]:
                tasks_given += 1
                send(link, list(oddities(conversation(name, assign.id)))[case][1])
                receive(link, wire.Order)
        assert site.client.status().problem is None, list(oddities(conversation(name, 1)))[case]
        job.show(), job.logs(), job.why(), site.client.queues()
    assert tasks_given > cases / 2
    site.rig.cli("workers")


def test_an_end_that_reaches_past_a_workers_own_attempts_frees_nothing(site):
    alice = site.user("alice")
    job = alice.submit(["true"], array="0-9", cpus=4)
    with websocket(alice.client.endpoint, WORKER_PATH) as link:
        send(link, hello("w"))
        key = orders_until(link, wire.Assign)[-1].id, 0
        send(link, wire.Report(1, ended=[wire.Ended(key, Cause.EXITED, 1.0, 2.0, 0, count=10)]))
        orders_until(link, wire.Ack)
        assert (job.show().counts, site.rig.worker().cpus_used) == ({"waiting": 10}, 4)
