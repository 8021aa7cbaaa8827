"""Stored scripts, files of output, early signals, requeueing and the further kinds of dependency."""

from pathlib import Path

import pytest

import taskyard
from tests.rig import until

# Each process says who it is on USR1, and all end once the file `done` exists.
_LISTENERS = """
listen='trap "echo $0 >> heard" USR1; echo $0 >> ready; until [ -e done ]; do sleep 0.05; done'
sh -c "$listen" plain &
TASKYARD_MARKED=1 sh -c "$listen" marked &
trap "echo first >> heard" USR1
echo first >> ready
until [ -e done ]; do sleep 0.05; done
wait
"""


def test_a_script_is_stored_as_it_was_at_submission(yard):
    (yard.dir / "job.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh -e\r\necho $0\r\necho $1 $2\r\nfalse\r\necho on\r\n")
    job = yard.client.job(
        yard.cli("submit", "--hold", "--array", 7, "--script", "job.sh", "--", "{}", "a").stdout.strip()
    )
    (yard.dir / "job.sh").unlink()
    job.release()
    assert job.wait() == "failed"
    copy, arguments = job.logs().decode().splitlines()
    assert (arguments, job.show().name) == ("7 a", "job.sh")
    assert not Path(copy).parent.exists()


def test_marks_are_filled_into_files_and_variables(yard):
    (yard.dir / "{job}-007.err").write_text("old\n")
    job = yard.submit(
        ["sh", "-c", "echo $0 $WHO ${AGAIN-unset}; echo err >&2", "{}"],
        array=[7],
        verbatim=True,
        error="{brace}job}-{index:3}.err",
        truncate=True,
        task_env={"WHO": "{job}.{index}@{worker}", "AGAIN": "{restarts}"},
    )
    assert job.wait() == "succeeded"
    assert (job.logs(), job.logs("stderr")) == (b"{} 1.7@w unset\n", b"")
    assert yard.lines("{job}-007.err") == ["err"]
    yard.submit(shell="echo out; echo err >&2", output="o", error="e").wait()
    assert (yard.lines("o"), yard.lines("e")) == (["out"], ["err"])


def test_a_signal_reaches_only_those_it_is_for(yard):
    job = yard.submit(script=_LISTENERS)
    until(lambda: len(yard.lines("ready")) == 3 and job.state == "running")
    for whom, heard in (("marked", ["marked"]), ("first", ["marked", "first"])):
        yard.cli("signal", job, "USR1", "--to", whom)
        until(lambda heard=heard: yard.lines("heard") == heard)
    (yard.dir / "done").touch()
    assert job.wait() == "succeeded"
    assert yard.lines("heard") == ["marked", "first"]


def test_a_signal_reaches_a_task_whose_start_has_yet_to_be_reported(yard):
    job = yard.submit(["sleep", "999"])
    until(lambda: yard.worker().cpus_used, "its slot")
    assert job.signal("KILL").changed == 1
    assert job.wait() == "failed"


def test_a_task_is_signalled_before_its_limit_and_requeues_itself(yard):
    script = """
    [ $TASKYARD_ATTEMPT = 2 ] && exit
    trap '' TERM
    trap 'taskyard requeue $TASKYARD_JOB_ID; echo $? > status; exit 3' USR1
    while :; do sleep 0.05; done
    """
    job = yard.submit(script=script, time="1h", signal="USR1@59m55s", signal_to="first")
    assert job.wait() == "succeeded"
    first, _ = job.show().tasks[0].attempts
    assert first.ended_at - first.started_at >= 2
    assert (first.exit_code, yard.lines("status")) == (3, ["0"])


def test_requeue_stops_what_runs_and_brings_back_what_has_ended(yard):
    job = yard.submit(shell="echo $TASKYARD_ATTEMPT >> ran; trap 'exit 0' TERM; [ -e quick ] || sleep 600")
    until(lambda: yard.lines("ran") and job.state == "running")
    yard.cli("requeue", "--hold", job)
    yard.wait_for(job, "held")
    assert "requeued" in yard.cli("show", job).stdout
    (yard.dir / "quick").touch()
    job.release()
    assert job.wait() == "succeeded"
    assert job.requeue().changed == 1
    assert job.wait() == "succeeded"
    assert yard.lines("ran") == ["1", "2", "3"]


def test_a_job_waits_for_a_failure_or_for_a_start(yard):
    parent = yard.submit(shell="until [ -e done ]; do sleep 0.05; done; exit 1", hold=True)
    rescue, companion = yard.submit(["true"], after_fail=parent), yard.submit(["true"], after_start=parent)
    assert [job.why().reasons[0].message for job in (rescue, companion)] == [
        "waiting for job 1 to fail, but job 1 is held",
        "waiting for job 1 to start, but job 1 is held",
    ]
    parent.release()
    assert (companion.wait(), parent.state, rescue.state) == ("succeeded", "running", "waiting")
    (yard.dir / "done").touch()
    assert rescue.wait() == "succeeded"
    assert yard.submit(["true"], after_fail=rescue).wait() == "skipped"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"signal": "USR1"}, "Write it like USR1@90s"),
        ({"signal": "USR1@90"}, "has no unit"),
        ({"signal_to": "first"}, "Add that option"),
        ({"truncate": True}, "Add one of those"),
        ({"error": "/dev/stderr"}, "would be the worker's"),
        ({"script": " \n"}, "the script is empty"),
        ({"script": "#" * (4 * 2**20 + 1)}, "past the limit of 4M"),
    ],
    ids=range(7),
)
def test_what_makes_no_sense_is_refused(rig, options, complaint):
    with pytest.raises(taskyard.BadInput, match=complaint):
        rig.submit(["true"], **options)
