"""The pace of heartbeats, which slows as the cluster grows."""

from taskyard.core.lifecycle import membership
from taskyard.model.messages.wire import Configure


def test_workers_learn_a_slower_pace_from_their_next_heartbeat_but_may_still_miss_two(desk, monkeypatch):
    monkeypatch.setattr(membership, "_HEARTBEATS_A_SECOND", 1)
    desk.configure(unreachable_after="15s")
    paces = []
    for number in range(8):
        desk.add_worker(f"w{number}")
        desk.take_sent(Configure)
        desk.measure("w0")
        desk.measure("w0")
        paces.append([message.heartbeat_seconds for message in desk.take_sent(Configure)])
    assert paces == [[], [], [3], [4], [5], [], [], []]
