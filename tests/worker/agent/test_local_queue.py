from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.addressing.spans import positions
from taskyard.model.messages.wire import Assign, Recall
from taskyard.worker.agent.local_queue import LocalQueue


def assign(id, spans, allocation=1, slots=1):
    return Assign(
        id=id,
        job=1,
        number=1,
        spans=spans,
        allocation=allocation,
        slots=slots,
        cpus=1,
        mem_bytes=0,
        gpus=(),
        time_limit_seconds=1,
    )


def keys(returned):
    return [(assignment, position) for assignment, spans in returned for position in positions(spans)]


def test_attempts_start_in_order_and_know_their_rank():
    local_queue = LocalQueue()
    local_queue.assign(assign(1, [(4, 6), (9, 11)], slots=3))
    assert [(held.key, held.rank) for held in local_queue.take_startable(1)] == [((1, 4), 0), ((1, 5), 1), ((1, 9), 2)]
    assert local_queue.take_startable(1) == []
    local_queue.finish((1, 5))
    assert [held.key for held in local_queue.take_startable(1)] == [(1, 10)]


def test_a_repeated_assignment_is_ignored_even_after_its_attempts_have_ended():
    local_queue = LocalQueue()
    local_queue.assign(assign(1, [(0, 1)]))
    local_queue.finish(local_queue.take_startable(1)[0].key)
    local_queue.assign(assign(1, [(0, 1)]))
    assert local_queue.take_startable(1) == []


def test_a_recall_gives_up_what_waits_and_names_what_has_started():
    local_queue = LocalQueue()
    local_queue.assign(assign(1, [(0, 5)]))
    local_queue.assign(assign(2, [(0, 1)]))
    local_queue.take_startable(1)
    assert local_queue.recall(Recall(1, [(0, 3)])) == ([(1, [(1, 3)])], [(1, 0)])
    assert keys(local_queue.give_up_backlog()) == [(1, 3), (1, 4), (2, 0)]


@pytest.mark.parametrize("ask_back", [None, LocalQueue.give_up_backlog, lambda each: each.recall(Recall(1, [(1, 2)]))])
def test_a_declined_successor_is_next_again_unless_it_was_asked_back(ask_back):
    local_queue = LocalQueue()
    local_queue.assign(assign(1, [(0, 2)]))
    (first,) = local_queue.take_startable(1)
    successor = local_queue.take_successor(first.key)
    if ask_back:
        ask_back(local_queue)
    assert [each.is_asked_back for each in local_queue.put_back_successors(first.key)] == [bool(ask_back)]
    local_queue.finish(first.key)
    assert local_queue.take_startable(1) == ([] if ask_back else [successor])


def test_a_successor_takes_over_its_slot_and_leaves_work_for_the_others():
    local_queue = LocalQueue()
    local_queue.assign(assign(1, [(0, 4)], slots=2))
    first, second = local_queue.take_startable(1)
    assert (local_queue.take_successor(first.key).key, local_queue.take_successor(second.key)) == ((1, 2), None)
    local_queue.finish(first.key)
    assert local_queue.take_startable(1) == []
    local_queue.finish(second.key)
    assert [held.key for held in local_queue.take_startable(1)] == [(1, 3)]


@given(st.lists(st.tuples(st.sampled_from(["assign", "finish", "recall", "give up"]), st.integers(0, 20)), max_size=40))
def test_each_attempt_starts_or_is_returned_exactly_once_and_no_allocation_overfills(steps):
    local_queue, assigned, settled, slots = LocalQueue(), [], [], {0: 1, 1: 2, 2: 3}
    for id, (step, number) in enumerate(steps, 1):
        if step == "assign":
            local_queue.assign(assign(id, [(0, number + 1)], allocation=number % 3, slots=slots[number % 3]))
            assigned += [(id, position) for position in range(number + 1)]
        elif step == "finish" and local_queue.running:
            local_queue.finish(list(local_queue.running)[number % len(local_queue.running)])
        elif step == "recall" and assigned:
            settled += keys(local_queue.recall(Recall(assigned[-1][0], [(number // 2, number + 1)]))[0])
        elif step == "give up":
            settled += keys(local_queue.give_up_backlog())
        settled += [held.key for allocation in slots for held in local_queue.take_startable(allocation)]
        running = Counter(held.assign.allocation for held in local_queue.running.values())
        assert all(running[allocation] <= most for allocation, most in slots.items())
    assert sorted(settled + keys(local_queue.give_up_backlog())) == assigned
