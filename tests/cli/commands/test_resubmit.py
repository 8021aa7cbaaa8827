"""`resubmit`, and `retry` with the options of `update`."""

import pytest

from taskyard import BadInput, TaskyardError
from taskyard.model.command.spec import JobSpec


def test_a_job_is_submitted_again_with_only_the_given_changes(shared, monkeypatch):
    monkeypatch.setenv("INHERITED", "old")
    parent = shared.submit(["true"], name="parent")
    script = "echo $INHERITED $A $B {lr} {seed} $PWD"
    options = {"env": {"A": "a", "B": "b"}, "grid": {"lr": "1", "seed": "1-2"}, "after": "last", "key": "once"}
    old = shared.submit(shell=script, name="sweep", hold=True, time="1h", **options)
    old.update(mem="200M")
    changes = "--grid", "seed=7", "--env", "B=new", "--time", "2h"
    new = shared.client.job(shared.cli("resubmit", old, *changes, env={"INHERITED": "new"}, cwd="/").stdout.strip())
    assert (new.wait(), new.logs().decode()) == ("succeeded", f"old a new 1 7 {shared.dir}\n")
    view = new.show()
    assert (view.name, view.asks.mem, view.asks.time) == ("sweep", 200 << 20, 7200)
    assert [each.job for each in view.dependencies] == [parent.id]
    assert old.state == "held" and old.resubmit(after=[], hold=True).show().dependencies == []
    assert shared.cli("resubmit", old, "--dry-run", "--array", "3", "--", "f", "{}").stdout == "f 3\n"
    assert "takes one job" in shared.cli("resubmit", old, new, "--", "f", status=2).stderr


def test_the_notices_about_the_old_job_are_left_behind(shared):
    old = shared.client.job(shared.client.create_job(JobSpec(command=["true"], cpus=999, hold=True, notices=[])).id)
    assert f"job {old.id} will wait" in old.show().spec.notices[0]
    assert not any("will wait" in notice for notice in old.resubmit(cpus=1, hold=True).show().spec.notices)


def test_filters_select_the_job_and_every_option_of_submit_applies(shared):
    shared.submit(["echo", "wanted"], name="model", hold=True)
    shared.submit(["echo", "other"], hold=True)
    assert shared.cli("resubmit", "last", "--named", "mod*", "--dry-run").stdout == "echo wanted\n"
    assert shared.cli("resubmit", "--named", "model", "--dry-run", "--", "ls", "-l").stdout == "ls -l\n"
    renamed = shared.cli("resubmit", "last", "--name", "model", "--estimate")
    assert "use --named" in renamed.stderr and "Nothing was submitted" in renamed.stdout


@pytest.mark.parametrize(
    ("command", "options", "printed"),
    [
        (["echo", "{}"], {"each": [b"\xff", "b c", "d"], "batch": 2}, b"\xff b c\nd\n"),
        (["echo", "{b}"], {"table": [{"a": 1, "b": "x"}, {"a": 2, "b": ""}]}, b"x\n\n"),
        (None, {"commands": ["echo 1", "echo 2"]}, b"1\n2\n"),
        (["word"], {"script": "echo $1"}, b"word\n"),
    ],
)
def test_the_items_and_the_script_are_kept(shared, command, options, printed):
    again = shared.submit(command, hold=True, **options).resubmit()
    assert (again.wait(), again.logs()) == ("succeeded", printed)


def test_a_change_leaves_nothing_behind_that_contradicts_it(shared):
    lines = shared.submit(["echo", "{/}", "{index}"], each=["a"], gpus=1, gpu_mem="1G", hold=True)
    rows = shared.submit(["echo", "{Learning_Rate}"], table=[{"learning rate": 1}], hold=True)
    with pytest.raises(BadInput, match=r"has '{/}', which the new items do not fill in"):
        lines.resubmit(grid={"x": "1"})
    with pytest.raises(BadInput, match=r"has '{Learning_Rate}', which"):
        rows.resubmit(array="1-2")
    assert rows.resubmit(grid={"learning_rate": "2"}).wait() == "succeeded"
    assert lines.resubmit(gpus=0).wait() == "succeeded"


def test_what_is_not_stored_cannot_be_resubmitted(shared):
    shared.cli("run", "--", "cat", input="piped")
    with pytest.raises(TaskyardError, match="was sent input"):
        shared.client.resubmit("last")
    with pytest.raises(TaskyardError, match="as a whole"):
        shared.client.resubmit("last.0")


def test_retry_takes_the_options_of_update_and_waits_for_what_it_selected(shared):
    shared.client.config({"queues.other.weight": 1})
    job = shared.submit(shell="[ {} = 1 -o $TASKYARD_CPUS = 2 ]", array="1-2", name="needy")
    assert job.wait() == "failed"
    shared.cli("retry", "--name", "needy", "--state", "failed", "--cpus", 2, "--queue", "other", "-j", 1, "--wait")
    view = job.show()
    assert (view.state, view.queue, view.max_running) == ("succeeded", "other", 1)
    assert [len(task.attempts) for task in view.tasks] == [1, 2]
