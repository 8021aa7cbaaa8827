from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.spans import positions
from taskyard.model.wire import Assign, Recall
from taskyard.worker.holdings import Holdings


def assign(id, spans, lane=1, slots=1):
    return Assign(
        id=id, job=1, number=1, spans=spans, lane=lane, slots=slots, cpus=1, mem_bytes=0, gpus=(), time_limit_seconds=1
    )


def keys(returned):
    return [(assignment, position) for assignment, spans in returned for position in positions(spans)]


def test_attempts_start_in_order_and_know_their_rank():
    holdings = Holdings()
    holdings.assign(assign(1, [(4, 6), (9, 11)], slots=3))
    assert [(held.key, held.rank) for held in holdings.take_startable(1)] == [((1, 4), 0), ((1, 5), 1), ((1, 9), 2)]
    assert holdings.take_startable(1) == []
    holdings.finish((1, 5))
    assert [held.key for held in holdings.take_startable(1)] == [(1, 10)]


def test_a_repeated_assignment_is_ignored_even_after_its_attempts_have_ended():
    holdings = Holdings()
    holdings.assign(assign(1, [(0, 1)]))
    holdings.finish(holdings.take_startable(1)[0].key)
    holdings.assign(assign(1, [(0, 1)]))
    assert holdings.take_startable(1) == []


def test_a_recall_gives_up_what_waits_and_names_what_has_started():
    holdings = Holdings()
    holdings.assign(assign(1, [(0, 5)]))
    holdings.assign(assign(2, [(0, 1)]))
    holdings.take_startable(1)
    assert holdings.recall(Recall(1, [(0, 3)])) == ([(1, [(1, 3)])], [(1, 0)])
    assert keys(holdings.give_up_backlog()) == [(1, 3), (1, 4), (2, 0)]


@pytest.mark.parametrize("ask_back", [None, Holdings.give_up_backlog, lambda each: each.recall(Recall(1, [(1, 2)]))])
def test_a_declined_successor_is_next_again_unless_it_was_asked_back(ask_back):
    holdings = Holdings()
    holdings.assign(assign(1, [(0, 2)]))
    (first,) = holdings.take_startable(1)
    successor = holdings.take_successor(first.key)
    if ask_back:
        ask_back(holdings)
    assert holdings.put_back_successor(first.key).is_asked_back == bool(ask_back)
    holdings.finish(first.key)
    assert holdings.take_startable(1) == ([] if ask_back else [successor])


def test_a_successor_takes_over_its_slot_and_leaves_work_for_the_others():
    holdings = Holdings()
    holdings.assign(assign(1, [(0, 4)], slots=2))
    first, second = holdings.take_startable(1)
    assert (holdings.take_successor(first.key).key, holdings.take_successor(second.key)) == ((1, 2), None)
    holdings.finish(first.key)
    assert holdings.take_startable(1) == []
    holdings.finish(second.key)
    assert [held.key for held in holdings.take_startable(1)] == [(1, 3)]


@given(st.lists(st.tuples(st.sampled_from(["assign", "finish", "recall", "give up"]), st.integers(0, 20)), max_size=40))
def test_each_attempt_starts_or_is_returned_exactly_once_and_no_lane_overfills(steps):
    holdings, assigned, settled, slots = Holdings(), [], [], {0: 1, 1: 2, 2: 3}
    for id, (step, number) in enumerate(steps, 1):
        if step == "assign":
            holdings.assign(assign(id, [(0, number + 1)], lane=number % 3, slots=slots[number % 3]))
            assigned += [(id, position) for position in range(number + 1)]
        elif step == "finish" and holdings.running:
            holdings.finish(list(holdings.running)[number % len(holdings.running)])
        elif step == "recall" and assigned:
            settled += keys(holdings.recall(Recall(assigned[-1][0], [(number // 2, number + 1)]))[0])
        elif step == "give up":
            settled += keys(holdings.give_up_backlog())
        settled += [held.key for lane in slots for held in holdings.take_startable(lane)]
        running = Counter(held.assign.lane for held in holdings.running.values())
        assert all(running[lane] <= most for lane, most in slots.items())
    assert sorted(settled + keys(holdings.give_up_backlog())) == assigned
