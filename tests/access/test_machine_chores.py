"""Booking and draining a machine that two users share, with a real server, workers and tokens."""

import subprocess

import pytest

from taskyard.model.errors import Forbidden
from tests.rig import until


def test_an_admin_books_and_drains_a_shared_machine(site):
    admin = site.rig
    alice, bob = site.user("alice"), site.user("bob")
    alice.add_worker("a", "--cpus", "2")
    bob.add_worker("b", "--cpus", "2")
    host = admin.worker("a").host

    with pytest.raises(Forbidden):
        alice.client.reserve(host, until="1h", user="alice")
    made = admin.cli("reserve", "b", "--from", "2h", "--until", "3h", "--user", "alice", "--reason", "demo")
    assert made.stdout == "1\n"
    admin.cli("server", "restart")
    long, short = bob.submit(["true"], time="4h"), bob.submit(["true"], time="1h")
    assert short.wait(60) == "succeeded"
    assert long.why().reasons[0].code == "booked"
    assert [reason.remedy for reason in alice.client.why(long).reasons if reason.remedy] == []
    assert f"{host} is booked for alice in 2h, for 1h (demo)." in bob.cli("workers").stdout
    with pytest.raises(Forbidden):
        bob.client.cancel_booking(1)
    alice.cli("bookings", "cancel", "1")
    assert long.wait(60) == "succeeded"

    running = alice.submit(shell="until [ -e go ]; do sleep 0.05; done")
    alice.wait_for(running, "running")
    drain = admin.spawn("drain", host, "--reason", "new driver", "--wait", stderr=subprocess.PIPE, text=True)
    assert drain.stderr.readline() == "taskyard: a takes no new work; 1 task to finish\n"
    assert "Only an admin can undo that" in alice.cli("resume", host, status=1).stderr
    assert "(new driver). An admin can give it work again" in alice.cli("workers").stdout
    assert drain.poll() is None
    (alice.dir / "go").touch()
    assert drain.communicate(timeout=60)[1].endswith(f"taskyard: {host} is drained\n")
    assert (drain.returncode, running.state) == (0, "succeeded")

    waiting = bob.submit(["true"])
    assert "drained" in waiting.why().reasons[0].message
    admin.cli("resume", host)
    until(lambda: waiting.state == "succeeded", "the job")
