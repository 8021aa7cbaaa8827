"""`scancel` and `scontrol` do not keep quiet about what they could not do."""

import psutil

from tests.rig import until


def test_scontrol_changes_the_time_limit_of_a_running_job(lab):
    job = lab.submit("-t", 5, "--wrap", "sleep 999")
    lab.rig.wait_for(job, "running")
    for _ in range(2):
        assert lab.run("scontrol", "update", f"JobId={job}", "TimeLimit=2:00:00").stderr == ""
    assert lab.lines("squeue", "-ho", "%l") == ["2:00:00"]
    assert "already started" in lab.run("scontrol", "update", f"JobId={job}", "Nice=5", status=1).stderr


def test_a_request_for_a_silent_worker_is_pending_or_fails(lab):
    job = lab.submit("--wrap", "sleep 999")
    lab.rig.wait_for(job, "running")
    agent = psutil.Process(lab.rig.agent_pid(lab.rig.worker().pid))
    agent.suspend()
    lab.client.config(unreachable_after="1s")
    until(lambda: lab.rig.worker().state == "unreachable")
    assert "no signal was sent" in lab.run("scancel", "-s", "USR1", job, status=1).stderr
    assert "the requeue of 1 task of job 1 is pending" in lab.run("scontrol", "requeue", job).stderr
    assert "the cancel of 1 task of job 1 is pending" in lab.run("scancel", job).stderr
    lab.client.config(unreachable_after=None)
    agent.resume()
    assert job.wait() == "cancelled"


def test_a_tilde_in_the_path_of_a_file_is_the_home_folder(lab):
    lab.env["HOME"] = str(home := lab.rig.dir / "someone")
    job = lab.submit("--output=~/job.out", "--wrap", "echo job; srun --output=~/step.out echo step")
    assert job.wait() == "succeeded"
    assert [(home / name).read_text() for name in ("job.out", "step.out")] == ["job\n", "step\n"]
