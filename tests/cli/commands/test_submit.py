import json
import os
import subprocess

import pytest

from tests.rig import until


def states(yard, job):
    return [task["state"] for task in yard.json("show", job)["tasks"]]


def test_submit_prints_the_id_alone(yard):
    done = yard.cli("submit", "--", "true")
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert json.loads(yard.cli("submit", "--json", "--", "true").stdout)["id"] == 2


def test_each_kind_of_job_gives_its_tasks_their_values(yard):
    for arguments, given, printed in [
        (["--array", "0-4:2,9", "--", "echo", "{}"], None, "0\n2\n4\n9\n"),
        (["--each", "-", "--", "echo", "{index}", "{.}", "{/}", "{/.}"], "d/a.gz\n\nb\n", "0 d/a a.gz a\n1 b b b\n"),
        (["--each", "-", "--null", "--", "printf", "[%s]", "{}"], "a\nb\0c\0", "[a\nb][c]"),
        (["--each", "-", "--placeholder", "@", "--", "echo", "{}@"], "a\n", "{}a\n"),
        (["--each", "-", "--shell", "echo $TASKYARD_INDEX $TASKYARD_ITEM"], "a\nb\n", "0 a\n1 b\n"),
        (["--table", "-", "--shell", "echo {lr}/{name}"], "lr;name\n0.1;$a\n2;b c\n", "0.1/$a\n2/b c\n"),
        (["--commands", "-"], "echo a | tr a b\n# no\necho {}\n", "b\n{}\n"),
    ]:
        assert yard.cli("run", "--keep-order", *arguments, input=given).stdout == printed


@pytest.mark.parametrize("command", [["--", "printf", "[%s]", "{}"], ["--shell", "printf '[%s]' {}"]])
def test_a_dry_run_prints_commands_that_a_shell_can_run(rig, command):
    lines = rig.cli("submit", "--dry-run", "--each", "-", *command, input="it's $(a)\nb c\n").stdout
    assert subprocess.check_output(["sh", "-c", lines], text=True) == "[it's $(a)][b c]"
    as_json = rig.cli("submit", "--dry-run", "--json", "--each", "-", *command, input="it's $(a)\nb c\n").stdout
    assert json.loads(as_json) == {"commands": lines.splitlines()}
    assert not os.path.exists(rig.home.path)


@pytest.mark.parametrize(
    ("command", "lines", "warning"),
    [
        (["gzip"], "a\n", "no placeholder"),
        (["bash", "-c", "gzip {}"], "a\n", ""),
        (["--env", "IN={}", "cat", "{}"], "a\n", "stays as it is in --env"),
        (["gzip", "{}"], "a \n", "ends in white space"),
        (["sh", "-c", 'gzip "$1"', "sh", "{}"], "a\n", ""),
    ],
)
def test_a_likely_slip_is_pointed_out(rig, command, lines, warning):
    told = rig.cli("submit", "--dry-run", "--each", "-", *command, input=lines).stderr
    assert warning in told
    assert bool(told) == bool(warning)


def test_a_task_inherits_its_surroundings_unless_told_otherwise(yard):
    (yard.dir / "sub").mkdir()
    script, env = 'echo "$A,$B,$SLURM_JOB_ID,$(pwd)"', {"A": "a", "B": "b", "SLURM_JOB_ID": "7"}
    for options, printed in [
        ([], f"a,b,,{yard.dir}"),
        (["--env", "A=x=y", "--unset-env", "B", "--cwd", "sub"], f"x=y,,,{yard.dir}/sub"),
        (["--clean-env", "--env", "B=kept"], f",kept,,{yard.dir}"),
    ]:
        assert yard.cli("run", *options, "--shell", script, env=env).stdout == printed + "\n"
    assert yard.spawn("run", "--shell", "umask", stdout=subprocess.PIPE, umask=0o027).communicate()[0] == b"0027\n"


def test_output_can_go_to_files_or_nowhere(yard):
    yard.cli("run", "--array", "3,4", "--output", "out/{job}.{index}", "--shell", "echo {}; echo err >&2")
    assert [yard.lines(f"out/1.{index}") for index in (3, 4)] == [["3", "err"], ["4", "err"]]
    assert yard.cli("run", "--output", "none", "--", "echo", "a").stdout == ""
    assert "discarded" in yard.cli("logs", 2).stderr


def test_dependencies_decide_what_runs(yard):
    yard.cli("submit", "--hold", "--array", "0-1", "--shell", "exit {}")
    for option in ("--after", "--after-any", "--after-each"):
        yard.cli("submit", option, 1, "--array", "0-1", "--", "true")
    yard.cli("submit", "--after", "1.0", "--after", 3, "--", "true")
    assert yard.json("why", 2)["reasons"][0]["code"] == "dependency"
    yard.cli("release", 1)
    yard.cli("wait", "1-5", status=1)
    assert [states(yard, job) for job in (2, 3, 4, 5)] == [
        ["skipped", "skipped"],
        ["succeeded", "succeeded"],
        ["succeeded", "skipped"],
        ["succeeded"],
    ]


def test_a_failed_task_is_retried_and_every_attempt_is_kept(yard):
    script = "echo try $TASKYARD_ATTEMPT; test $TASKYARD_ATTEMPT = 2"
    assert yard.cli("run", "--retries", 3, "--shell", script).stdout == "try 2\n"
    assert yard.cli("logs", 1).stdout == "try 2\n"
    assert yard.cli("logs", 1, "--attempt", 1).stdout == "try 1\n"


def test_max_fails_skips_the_rest(yard):
    yard.cli("run", "--array", "1-9", "--max-running", 1, "--max-fails", 2, "--", "false", status=1)
    assert yard.json("show", 1)["counts"] == {"failed": 2, "skipped": 7}


def test_max_running_keeps_tasks_apart(yard):
    yard.cli("run", "--array", "1-6", "--max-running", 1, "--shell", "mkdir only && sleep 0.05 && rmdir only")
    assert states(yard, 1) == ["succeeded"] * 6


def test_higher_priorities_go_first(yard):
    yard.cli("drain", "w")
    for priority in ("low", "-5", "normal", "high", "101"):
        yard.cli("submit", "--cpus", 2, "--priority", priority, "--shell", f"echo {priority} >> order")
    yard.cli("resume", "w")
    yard.cli("wait", "1-5")
    assert yard.lines("order") == ["101", "high", "normal", "-5", "low"]


def test_labels_resources_and_names_choose_the_worker(yard):
    yard.add_worker("v", "--cpus", 1, "--gpus", "none", "--label", "disk=ssd", "--resource", "licence=1")
    for options, worker in [
        (["--label", "disk=ssd"], "v"),
        (["--resource", "licence=1"], "v"),
        (["--on", "v"], "v"),
        (["--avoid", "w"], "v"),
        (["--on", "v,w", "--avoid", "v"], "w"),
    ]:
        assert yard.cli("run", *options, "--", "printenv", "TASKYARD_WORKER").stdout == worker + "\n"


def test_a_key_makes_one_job_from_any_shell(yard):
    ids = [yard.cli("submit", "--key", "k", "--shell", "echo x >> f", env={"SHLVL": n}).stdout for n in "12"]
    assert ids == ["1\n", "1\n"]
    yard.cli("wait", 1)
    assert (yard.lines("f"), len(yard.json("ls"))) == (["x"], 1)


def test_a_task_can_submit(yard):
    yard.cli("run", "--", "taskyard", "submit", "--shell", "echo $TASKYARD_JOB_ID > inner")
    assert until(lambda: yard.lines("inner")) == ["2"]


@pytest.mark.parametrize("arguments", [["submit", "--", "true"], ["ls"]])
def test_commands_that_run_in_loops_import_nothing_heavy(yard, arguments):
    report = yard.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "taskyard.transport.http_client" in imported
    assert not imported & {"asyncio", "http", "psutil", "sqlite3", "subprocess", "taskyard.core", "taskyard.server"}
