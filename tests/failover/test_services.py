"""A service while the leader is replaced."""

import pytest

from tests.rig import kill
from tests.services.visiting import ask_once, forward, start


@pytest.mark.slow
def test_a_replica_and_a_running_forward_outlive_the_leader(pair):
    pair.start_first().start_second()
    pair.add_box()
    alice = pair.site.user("alice")
    start(alice)
    port = forward(alice, "web")
    pid = ask_once(port)["pid"]
    kill(pair.first.server_pid)
    assert ask_once(port)["pid"] == pid
