"""`--begin` and `--every` on a real server."""

import subprocess
import time
from itertools import pairwise

import pytest

import taskyard
from taskyard.model.command.spec import JobSpec
from tests.rig import kill, until
from tests.slurm.lab import Lab

NOTE = "echo $TASKYARD_SCHEDULED_AT >> runs"


def schedule_of(rig):
    (schedule,) = rig.client.schedules()
    return schedule


def test_a_job_waits_for_its_time_and_says_so(yard):
    night = yard.cli("submit", "--begin", "2h", "--key", "k", "--cpus", 2, "--", "true").stdout.strip()
    soon = yard.submit(["true"], begin="1s")
    assert soon.wait(60) == "succeeded"
    view = soon.show()
    assert view.submitted_at + 0.5 < view.begin_at <= view.started_at
    why = yard.client.why(night)
    assert [reason.code for reason in why.reasons] == ["begin-time"]
    assert why.expected_start == pytest.approx(time.time() + 7200, abs=120)
    assert "begins" in yard.cli("show", night).stdout
    assert yard.cli("submit", "--begin", "3h", "--key", "k", "--cpus", 2, "--", "true").stdout.strip() == night
    assert "has passed" in yard.submit(["true"], begin="2020-01-01").notices[0]

    lab = Lab(yard)
    job = lab.run("sbatch", "--parsable", "--begin=now+1hour", "--wrap=true").stdout.strip()
    assert lab.run("squeue", "-h", "-j", job, "-o", "%T %r").stdout == "PENDING BeginTime\n"


@pytest.mark.slow
def test_runs_do_not_overlap_unless_they_may(yard):
    first = yard.submit(shell=f"{NOTE}; until [ -e go ]; do sleep 0.05; done", every="1s", cpus=0.1)
    eager = yard.submit(["sleep", "600"], every="1s", overlap=True, cpus=0.1)
    until(lambda: yard.client.schedules()[1].runs >= 4, "runs that overlap")
    assert yard.client.schedules()[0].runs == 1
    assert f"after job {first.id}" in yard.cli("schedules").stdout
    assert f"schedule {eager.id} goes on" in eager.cancel().notices[-1]
    yard.cli("schedules", "remove", eager.id)
    (yard.dir / "go").touch()
    until(lambda: len(yard.lines("runs")) >= 3, "more runs")
    one, two, three = map(int, yard.lines("runs")[:3])
    assert two >= one + 3 and three > two  # the times that it missed have made one run


@pytest.mark.slow
def test_downtime_is_made_up_by_one_run_and_a_pause_by_none(yard):
    first = yard.submit(shell=NOTE, begin="2s", every="1s", overlap=True)
    kill(yard.server_pid)
    killed_at = time.time()
    until(lambda: time.time() > killed_at + 4.5, "three times to pass")
    yard.start(worker=False)
    until(lambda: schedule_of(yard).runs >= 2, "a second run")
    assert yard.json("schedules", "pause", first.id)[0]["next_at"] is None
    second = yard.client.show(first.id + 1)
    assert int(second.spec.task_env["TASKYARD_SCHEDULED_AT"]) > killed_at + 3.5  # the first run stood for the others

    paused = schedule_of(yard)
    assert yard.submit(["true"], begin="1.2s").wait(60) == "succeeded"
    assert schedule_of(yard).runs == paused.runs
    resumed_at = time.time()
    assert yard.client.resume_schedule(first).next_at > resumed_at
    until(lambda: len(yard.lines("runs")) > paused.runs, "a run after the pause")
    assert all(earlier < later for earlier, later in pairwise(sorted(map(int, yard.lines("runs")))))


@pytest.mark.slow
def test_each_run_of_a_snapshot_has_that_code_even_after_a_prune(yard):
    (yard.dir / "job.sh").write_text("echo old\n")
    subprocess.run("git init -q && git add job.sh", shell=True, cwd=yard.dir, check=True)
    yard.cli("submit", "--snapshot", "--every", "1s", "--", "sh", "job.sh")
    (yard.dir / "job.sh").write_text("echo new\n")
    until(lambda: yard.client.prune("0s"), "a run to prune")
    runs = schedule_of(yard).runs
    until(lambda: schedule_of(yard).runs > runs, "one more run")
    last = yard.client.job(schedule_of(yard).last_job)
    assert (last.wait(60), last.logs()) == ("succeeded", b"old\n")


def test_a_schedule_with_a_time_zone_makes_later_runs(rig):
    """Every cron schedule has a zone. An interval stands in for one here, since cron is due once a minute at most."""
    rig.start(worker=False)
    rig.client.create_job(JobSpec(command=["true"], every="1s", timezone="Europe/Berlin", overlap=True))
    until(lambda: schedule_of(rig).runs > 1 or schedule_of(rig).problem, "the second run")
    assert schedule_of(rig).problem is None


def test_a_cron_schedule_is_in_its_submitters_zone_and_its_first_run_goes_with_it(rig):
    rig.start(worker=False)
    words = "submit", "--every", "30 2 * * *", "--key", "nightly", "--", "true"
    assert [rig.cli(*words, env={"TZ": "Asia/Kolkata"}).stdout for _ in range(2)] == ["1\n", "1\n"]
    schedule = schedule_of(rig)
    assert (schedule.timezone, time.gmtime(schedule.next_at)[3:5]) == ("Asia/Kolkata", (21, 0))
    assert rig.client.why(1).expected_start == schedule.next_at

    rig.client.pause_schedule(1)
    assert rig.client.job(1).state == "cancelled"
    assert rig.client.resume_schedule(1).next_at == schedule.next_at
    assert "as long as its schedule" in rig.client.prune_jobs(1).problems[0]
    rig.client.remove_schedule(1)
    assert (rig.client.schedules(), rig.client.prune_jobs(1).jobs) == ([], 1)
    assert "there is no schedule 1" in rig.cli("schedules", "pause", 1, status=1).stderr
    with pytest.raises(taskyard.BadInput, match="wait only for their time"):
        rig.submit(["true"], every="1h", after=1)


@pytest.mark.slow
def test_a_schedule_has_the_rights_of_its_maker_and_shows_why_it_cannot_submit(site):
    alice, bob = site.user("alice"), site.user("bob")
    site.client.config({"queues.team.users": "alice"})
    first = alice.submit(["true"], every="1s", overlap=True, queue="team")
    with pytest.raises(taskyard.TaskyardError, match="belongs to alice"):
        bob.client.remove_schedule(first.id)

    site.client.config({"queues.team.users": "bob"})
    assert "team" in until(lambda: schedule_of(alice).problem, "a refusal")
    assert schedule_of(bob).problem is None
    site.client.config({"queues.team.users": None})
    until(lambda: not schedule_of(alice).problem, "a run")
    assert site.client.show(schedule_of(alice).last_job).user == "alice"

    site.client.revoke_token("alice")
    until(lambda: schedule_of(bob).paused, "the schedule to pause")
    with pytest.raises(taskyard.TaskyardError, match="revoked"):
        site.client.resume_schedule(first.id)
    runs = taskyard.Client(site.token("laptop", user="alice")).resume_schedule(first.id).runs
    until(lambda: schedule_of(bob).runs > runs, "a run with the new token")
