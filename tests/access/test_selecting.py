"""Selecting jobs by name, user, state and queue, and `prune` with those filters."""

import pytest

from taskyard import BadInput, Forbidden, JobFilter, NotFound
from taskyard.model.addressing.selectors import Filters, parse_dependency, parse_selection
from tests.rig import until


@pytest.mark.parametrize("name", ["plain", "a b,c", "50%2C/x=y", "naïve\u2003\n"])
def test_any_name_survives_being_written_as_a_selector(name):
    assert parse_selection(str(JobFilter(name=name))) == ([], Filters(name=(name,)))


@pytest.mark.parametrize(
    "wrong", [{}, {"name": ""}, {"name": []}, {"ids": [], "name": "a"}, {"ids": "", "user": "a"}, {"state": "done"}]
)
def test_an_empty_filter_does_not_mean_every_job(wrong):
    with pytest.raises(BadInput):
        JobFilter(**wrong)


def test_a_dependency_tells_names_from_ids():
    assert list(parse_dependency("3 last.1,my step,all")) == ["3 last.1", "name=my%20step", "all"]
    for wrong in ("", "5-3", "1.2.3"):
        with pytest.raises(BadInput):
            list(parse_dependency(wrong))


def test_filters_select_ones_own_jobs_unless_they_name_a_user(site):
    alice, bob = site.user("alice"), site.user("bob")
    site.client.config({"queues.slow.weight": 1})
    a, b, odd = (alice.submit(["true"], name=name, hold=True) for name in ("train-a", "train-b", "x/y, 5%"))
    slow = alice.submit(["true"], name="Train-c", queue="slow")
    his = bob.submit(["true"], name="train-a", hold=True)

    def ids(client, *given, **filters):
        return [job.id for job in client.selected(JobFilter(*given, **filters))]

    assert ids(alice.client, name="train-*") == [a.id, b.id]
    assert ids(alice.client, name=["x/y, 5%", "?rain-c"]) == [odd.id, slow.id]
    assert ids(alice.client, name="train-a", user="*") == [a.id, his.id]
    assert ids(alice.client, "last", name="train-*") == [b.id]
    assert ids(alice.client, f"{b}-{his}", state="held", name="t*") == [b.id, his.id]
    assert ids(alice.client, queue="slow") == ids(alice.client, state=["waiting", "failed"]) == [slow.id]
    assert [job.id for job in alice.client.jobs(name="train-a")] == [a.id, his.id]
    assert alice.client.job(JobFilter("last.0", name="x/y, 5%")) == odd.task(0)

    with pytest.raises(NotFound, match="no unfinished job of yours matches --name 'train-"):
        site.client.cancel(JobFilter(name="train-*"))  # an admin
    with pytest.raises(Forbidden, match="belongs to bob"):
        alice.client.cancel(JobFilter(name="train-*", user="*"))
    with pytest.raises(Forbidden, match="belongs to bob"):
        alice.client.diff(JobFilter("last", user="*"))
    secret = bob.submit(["echo", "{key}"], name="sweep", grid={"key": ["secret"]}, hold=True).task(0)
    assert "secret" in str(secret.show()) and "secret" not in str(alice.client.show(secret))
    for other in (alice.client, site.client):  # not even an admin, as whom the new job would run
        with pytest.raises(Forbidden, match="belongs to bob"):
            other.resubmit(secret.id)
    with pytest.raises(BadInput, match="cannot share a list"):
        alice.client.cancel([a, JobFilter(name="train-b")])
    assert "2 jobs match (1, 2)" in alice.cli("why", "--name", "train-*", status=2).stderr
    assert "train-b" in alice.cli("cancel", "--name", "train-*", "--dry-run").stdout
    assert f"job {a} is not running" in alice.cli("exec", "--name", "train-a", "--", "ls", "-l", status=None).stderr
    assert {job.state for job in (a, b, odd, his)} == {"held"}

    alice.cli("update", "--in-queue", "slow", "--queue", "default")
    assert slow.show().queue == "default"
    assert site.client.cancel(JobFilter(name="train-*", user="alice")).jobs == [a.id, b.id]
    assert his.state == "held"

    again = alice.submit(["true"], name="train-a", hold=True)
    follower = alice.submit(["true"], after=["train-a", slow])
    assert [each.job for each in follower.show().dependencies] == [slow.id, again.id]
    assert f"job {follower} depends on job {again}" in follower.notices
    assert alice.submit(["true"], after="train-?").state == "skipped"  # the latest train-b was cancelled
    with pytest.raises(BadInput, match="--after: no job of yours matches --name 'trian'"):
        alice.submit(["true"], after="trian")


def test_prune_takes_filters_and_says_what_it_frees(site):
    alice = site.user("alice")
    alice.add_worker("hers", "--gpus", "none")
    large, other = (alice.submit(["head", "-c", 3 << 20, "/dev/zero"], name=name) for name in ("old", "other"))
    held = alice.submit(["true"], name="old", hold=True)
    until(lambda: large.state == other.state == "succeeded")

    assert alice.client.prune_jobs(JobFilter(name="old"), older_than="1h").jobs == 0
    assert site.client.prune_jobs(older_than="0s", dry_run=True).jobs == 2
    preview = alice.cli("prune", "--name", "old", "--dry-run")
    assert "would prune 1 job and free 3M" in preview.stderr and len(preview.stdout.splitlines()) == 2
    assert not large.show().pruned
    assert "pruned 1 job and freed 3M" in alice.cli("prune", "--name", "old", "--older-than", "0s").stderr
    assert [job.show().pruned for job in (large, other, held)] == [True, False, False]
