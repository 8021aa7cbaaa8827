"""A PostgreSQL store that goes back in time also takes back the epoch of its leader."""

import pytest

from tests.rig import kill


@pytest.mark.slow
def test_a_worker_serves_a_lower_epoch_once_no_later_leader_answers(pair, postgresql):
    first = pair.start_first().first
    pair.add_box()
    kill(first.server_pid)
    postgresql.ask("UPDATE taskyard.facts SET record = '-1' WHERE name = 'epoch'", pair.url)
    first.cli("server", "start")
    assert first.submit(["true"]).wait(60) == "succeeded"
