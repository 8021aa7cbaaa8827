"""A running task takes a new time limit, and its early signal moves with it."""

from tests.rig import until
from tests.worker.scenes import UNTIL_GO, pids_of

NOTES_THE_SIGNAL = f"trap 'echo warned >> signals' USR1; echo $$ >> pids; {UNTIL_GO}"


def test_the_early_signal_moves_with_a_shortened_limit_and_comes_once(shared):
    job = shared.submit(shell=NOTES_THE_SIGNAL, time="10h", signal="USR1@1h", signal_to="first")
    pids_of(shared)
    shared.wait_for(job, "running")
    shared.cli("update", job, "--time", "3601s")
    until(lambda: shared.lines("signals") == ["warned"], "the signal for the shorter limit")
    shared.cli("update", job, "--time", "1s")
    assert job.wait(60) == "timed-out"
    assert shared.lines("signals") == ["warned"]
