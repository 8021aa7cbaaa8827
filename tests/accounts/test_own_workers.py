"""People who share a machine without root, and a worker that runs everyone's tasks under one account."""

import pytest

from tests.rig import is_alive, until
from tests.server.scripts import await_file

pytestmark = pytest.mark.slow


def submit(login, shell, **options):
    return login.client.submit(shell=shell, **{"cwd": "/tmp", "env": {"PATH": login.env["PATH"]}} | options)


def test_two_accounts_with_workers_of_their_own_never_hold_one_gpu_together(box):
    server = box.bob.serve()
    box.bob.client = server.client
    alice = server.admit(box.alice)
    del alice.env["TASKYARD_SERVER"]
    gpu = {"CUDA_VISIBLE_DEVICES": "0"}
    server.add_worker(box.bob, "bobs", env=gpu)

    waiting = submit(alice, "id -un")
    (reason,) = waiting.why().reasons
    assert reason.code == "no-eligible-worker" and "another user's tasks" in reason.message

    said = alice.cli("login", "--worker", alice.join, env=gpu).stderr
    assert "alice@box" in said and "will not come back after a reboot" in said
    assert (waiting.wait(60), waiting.logs()) == ("succeeded", b"alice\n")

    holder = submit(box.bob, await_file("/tmp/go"), gpus=1)
    until(lambda: holder.state == "running")
    # Making the folder fails while the other holds it.
    script = "mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.05 && rmdir gpu$CUDA_VISIBLE_DEVICES && id -un"
    jobs = {login.name: submit(login, script, gpus=1, cpus=0.1, array="1-10") for login in (alice, box.bob)}
    assert "0 of 1 GPU free" in jobs["alice"].why().reasons[0].message
    box.path("/tmp/go").touch()
    for name, job in jobs.items():
        assert (job.wait(60), job.logs()) == ("succeeded", f"{name}\n".encode() * 10)

    (pid,) = [worker.pid for worker in server.client.workers() if worker.name == "alice@box"]
    alice.cli("logout")
    until(lambda: not is_alive(pid), "her worker to end")
    assert [worker.name for worker in server.client.workers()] == ["bobs"]


def test_only_an_admin_can_let_a_worker_take_other_users_tasks(box):
    server = box.root.serve()
    alice, bob = server.admit(box.alice), server.admit(box.bob)
    refused = alice.cli("worker", "--shared", "--gpus", "none", status=1).stderr
    assert "--shared" in refused and "admin" in refused

    # Root is no admin with her token, and her tasks do not become root's.
    server.add_worker(box.root, "lent", "--gpus", "none", join=alice.join)
    hers, his = submit(alice, "id -un"), submit(bob, "id -un")
    assert (hers.wait(60), hers.logs(), his.state) == ("succeeded", b"alice\n", "waiting")

    server.add_worker(box.root, "shared", "--shared", "--gpus", "none", join=server.token("box", "worker"))
    assert (his.wait(60), his.logs()) == ("succeeded", b"root\n")
