"""Notifications from a real server, to mock receivers on loopback."""

import base64
import json
import threading

import pytest

import taskyard
from taskyard.model.text import encode_json
from tests.notifications.receivers import Webhook
from tests.rig import until
from tests.services.visiting import start
from tests.slurm.lab import Lab

SECRET = "hunter2"


def settled(job):
    """Wait until none of a finished job's messages is still to be tried, and return them."""
    job.wait(60)
    until(lambda: all(each.next_try is None for each in job.show().notifications), "its messages to settle")
    return job.show().notifications


def test_each_event_is_sent_once_and_an_array_sends_one_summary(yard, hook):
    array = yard.submit(["sh", "-c", "[ {} != 3 ]"], array="1-20", notify=hook.url, notify_on="start,end", name="a\nb")
    settled(array)
    assert hook.events() == [(1, "start"), (1, "end")]
    summary = hook.messages[1]
    assert (summary["state"], summary["counts"], summary["name"]) == ("failed", {"failed": 1, "succeeded": 19}, "a\nb")
    assert summary["text"].startswith(r"Job 1 (a\nb) failed after") and summary["text"].endswith("19 succeeded.")
    assert hook.requests[0][1]["Content-Type"] == "application/json"

    assert settled(yard.submit(["true"], notify=hook.url, notify_on="fail")) == []
    flaky = yard.submit(["sh", "-c", "[ -e fixed ] || exit 3"], notify=hook.url, notify_on=["end", "fail"])
    settled(flaky)
    (yard.dir / "fixed").touch()
    flaky.retry()
    settled(flaky)
    assert [(each["event"], each["exit_code"]) for each in hook.messages[2:]] == [("fail", 3), ("end", 0)]

    settled(yard.submit(["true"], after=array, notify=hook.url, notify_on="start,fail"))
    held = yard.submit(["true"], hold=True, notify=hook.url)
    held.cancel()
    settled(held)
    assert [(each["event"], each["state"]) for each in hook.messages[4:]] == [("fail", "skipped"), ("end", "cancelled")]
    assert len({each["id"] for each in hook.messages}) == 6


def test_a_service_notifies_of_its_job_and_not_of_each_replica(yard, hook):
    old = start(yard, notify=hook.url)
    start(yard, version="2")
    settled(yard.client.job(old.id))
    settled(yard.client.job(start(yard, "bad", command=["false"], max_fails=2, notify=hook.url, wait=False).id))
    assert [(each["state"], each["exit_code"]) for each in hook.messages] == [("succeeded", None), ("failed", None)]
    assert "exit status" not in hook.messages[0]["text"]


def test_a_failed_delivery_shows_and_is_retried_and_its_target_stays_secret(yard, hook):
    hook.status = lambda: 503
    target = f"http://me:{SECRET}@{hook.address}/{SECRET}?token={SECRET}"
    job = yard.client.job(yard.cli("submit", "--notify", target, "--", "true").stdout.strip())
    until(lambda: [each for each in job.show().notifications if each.error], "a failed try")
    shown = yard.cli("show", job, "--env").stdout
    assert "end to http://127.0.0.1/…: retrying after" in shown and "HTTP status 503" in shown
    assert SECRET not in shown + encode_json(job.show(env=True)).decode() + yard.logs()

    assert yard.client.prune_jobs(job).jobs == 1  # the message outlasts its job
    hook.status = lambda: 200
    assert hook.wait_for(1)[0]["state"] == "succeeded"
    path, headers = hook.requests[-1]
    assert path == f"/{SECRET}?token={SECRET}"
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")).decode() == f"me:{SECRET}"


def test_a_receiver_that_hangs_holds_up_no_other(yard, hook):
    answer = threading.Event()
    with Webhook() as stuck:
        stuck.status = lambda: answer.wait(60) and 200
        jobs = [yard.submit(["true"], notify=[stuck.url, hook.url]) for _ in range(5)]
        assert {job for job, _ in (hook.wait_for(5) and hook.events())} == {job.id for job in jobs}
        assert stuck.messages == []
        answer.set()
        assert [each.state for job in jobs for each in settled(job)] == ["delivered"] * 10


def test_a_default_applies_to_later_jobs_unless_they_say_otherwise(yard, hook):
    with pytest.raises(taskyard.BadInput, match="--notify-on needs a target"):
        yard.submit(["true"], notify_on="end")
    shown = yard.cli("notify", "set", "-", "--on", "fail", input=f"{hook.url}/{SECRET}\n").stdout
    assert shown.startswith("default  http://127.0.0.1/… on fail\nallowed  any target\n")
    for command, options in [
        ("false", {}),
        ("true", {}),
        ("true", {"notify_on": "start"}),
        ("false", {"notify": "none"}),
    ]:
        settled(yard.submit([command], **options))
    yard.client.set_default_notification([])
    settled(yard.submit(["false"]))
    assert hook.events() == [(1, "fail"), (3, "start")]


@pytest.mark.slow
def test_apprise_sends_mail_and_other_kinds_and_sbatch_uses_the_mail_server(yard, hook, mail):
    lab = Lab(yard)
    early = lab.submit("--mail-type=END", "--mail-user=ann", "--wrap=true")
    assert "ignoring --mail-type, since mail is not set up" in early.show().spec.notices[0]
    with pytest.raises(taskyard.BadInput, match="mail is not set up"):
        yard.submit(["true"], notify="mailto:ann@lab.invalid")

    yard.cli("notify", "mail", f"{mail.url}&to=admin@lab.invalid", "--domain", "lab.invalid")
    assert not lab.run("sbatch", "--mail-type=FAIL", "--mail-user=ann", "-J", "fit", "--wrap=exit 4").stderr
    yard.submit(["true"], notify=f"json://{hook.address}/hook")
    ((recipients, subject, text),) = mail.wait_for(1)
    assert (recipients, subject) == (["ann@lab.invalid"], "Taskyard job 2: failed")
    assert "Job 2 (fit) failed after" in text and "exit status 4" in text
    assert hook.wait_for(1)[0]["title"] == "Taskyard job 3: succeeded"
    assert "--mail-type: 'SOON' is not known" in lab.run("sbatch", "--mail-type=soon", "--wrap=true", status=1).stderr


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"notify": f"{SECRET}.invalid/x"}, "is not a URL"),
        ({"notify": f"http://127.0.0.1/{SECRET}\r\nHost: x"}, "control character"),
        ({"notify": f"http:///{SECRET}"}, "needs a host"),
        ({"notify": f"no-such-service://{SECRET}"}, "Apprise does not accept"),
        ({"notify": [f"http://127.0.0.1/{SECRET}"] * 11}, "past the limit"),
        ({"notify": "none", "notify_on": "done"}, "'done' is not an event"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent_and_without_quoting_the_target(rig, options, complaint):
    with pytest.raises(taskyard.BadInput, match=complaint) as refusal:
        rig.submit(["true"], **options)
    assert SECRET not in str(refusal.value)


def test_the_guide_shows_every_field_of_the_message(pytestconfig):
    from taskyard.model.notifications.messages import Message

    guide = (pytestconfig.rootpath / "docs/guides/notifications.md").read_text()
    assert tuple(json.loads(guide.partition("```json")[2].partition("```")[0])) == Message.__struct_fields__
