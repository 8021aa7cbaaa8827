import base64
import json
from subprocess import PIPE

JOB_FIELDS = {"id", "name", "user", "queue", "state", "counts"}


def test_json_has_the_fields_that_scripts_rely_on(yard):
    yard.cli("run", "--each", "-", "--shell", "exit {}", input="3\n", status=3)
    yard.cli("submit", "--cpus", 64, "--", "true")
    job = yard.json("show", 1)
    (task,) = job["tasks"]
    (attempt,) = task["attempts"]
    assert job.keys() >= JOB_FIELDS
    assert task.items() >= {"index": 0, "item": "3", "state": "failed", "exit_code": 3}.items()
    assert attempt.items() >= {"number": 1, "worker": "w", "state": "failed", "cpus": 1, "gpus": []}.items()
    assert 1e9 < attempt["started_at"] <= attempt["ended_at"]
    assert [(row.keys() >= JOB_FIELDS, "tasks" in row) for row in yard.json("ls")] == [(True, False)] * 2
    why = yard.json("why", 2)
    assert (why["reasons"][0]["code"], why["reasons"][0]["workers"], why["expected_start"]) == ("too-big", 1, None)
    (worker,) = yard.json("workers")
    assert worker.keys() >= {"name", "state", "host", "rack", "pool", "pid", "cpus", "running", "backlog"}
    assert yard.json("server", "status").items() >= {"running": True, "pid": yard.server_pid, "leader": True}.items()


def test_ls_lists_unfinished_and_recent_jobs_with_reasons(yard):
    assert "no jobs yet" in yard.cli("ls").stderr
    yard.submit(["true"], cpus=64)
    yard.client.wait([yard.submit(["true"]) for _ in range(22)])
    lines = yard.cli("ls").stdout.splitlines()
    assert len(lines) == 1 + 1 + 20
    assert lines[1].split()[:3] == ["1", "true", "waiting"]
    assert lines[1].endswith("too-big")
    assert len(yard.json("ls", "--all")) == 23
    assert [job["id"] for job in yard.json("ls", "--state", "waiting")] == [1]
    assert yard.json("ls", "--user", "somebody-else") == []


def test_show_lists_a_thousand_tasks_unless_asked_for_all(yard):
    yard.submit(["true"], array="1-6001", hold=True)
    done = yard.cli("show", 1, "--json")
    assert len(json.loads(done.stdout)["tasks"]) == 1000
    assert "first 1,000 of 6,001" in done.stderr
    assert [task["index"] for task in yard.json("show", 1, "--tasks", "all")["tasks"]] == list(range(1, 6002))
    assert [task["index"] for task in yard.json("show", "1.77")["tasks"]] == [77]


def test_show_picks_tasks_names_signals_and_keeps_the_environment_to_itself(yard):
    yard.submit(commands=["true", "kill -SEGV $$"], env={"TOKEN": "hunter2"}).wait()
    assert [task["index"] for task in yard.json("show", 1, "--failed")["tasks"]] == [1]
    assert [task["index"] for task in yard.json("show", 1, "--state", "succeeded")["tasks"]] == [0]
    shown = yard.cli("show", 1).stdout
    assert "SIGSEGV" in shown
    assert "hunter2" not in shown + yard.cli("show", 1, "--json").stdout
    assert "TOKEN=hunter2" in yard.cli("show", 1, "--env").stdout


def test_logs_picks_streams_tasks_and_tails(yard):
    yard.submit(shell="echo 1{}; printf 2{}; echo e{} >&2; test {} = a", each=["a", "b"]).wait()
    done = yard.cli("logs", 1)
    assert (done.stdout, done.stderr) == ("1a\n2a1b\n2b", "ea\neb\n")
    assert yard.cli("logs", "1.1", "--stderr").stdout == "eb\n"
    assert yard.cli("logs", 1, "--tail", 1).stdout == "2a2b"
    assert yard.cli("logs", 1, "--failed").stdout == "==> 1.1 (b) failed: exit status 1 <==\n1b\n2b\n"
    assert "no task of 1.0" in yard.cli("logs", "1.0", "--failed").stderr
    pieces = map(json.loads, yard.cli("logs", "1.0", "--json").stdout.splitlines())
    assert b"".join(base64.b64decode(piece["data"]) for piece in pieces if piece["stream"] == "stdout") == b"1a\n2a"


def test_logs_says_why_a_task_that_never_began_has_no_output(yard):
    yard.submit(["no-such-program"]).wait()
    assert "cannot run no-such-program" in yard.cli("logs", 1).stderr


def test_logs_follows_a_job_from_before_its_start_to_its_end(yard):
    job = yard.submit(shell="echo first; until test -e go; do sleep 0.05; done; echo last", hold=True)
    logs = yard.spawn("logs", "-f", "last", stdout=PIPE, stderr=PIPE, text=True)
    assert "has not started" in logs.stderr.readline()
    job.release()
    assert logs.stdout.readline() == "first\n"
    (yard.dir / "go").touch()
    assert (logs.stdout.read(), logs.wait()) == ("last\n", 0)


def test_wait_succeeds_only_if_all_did(yard):
    good, bad, held = yard.submit(["true"]), yard.submit(["false"]), yard.submit(["true"], hold=True)
    assert yard.json("wait", good)["counts"] == {"succeeded": 1}
    assert "1 failed" in yard.cli("wait", good, bad, status=1).stderr
    assert "tasks named: 1 failed" in yard.cli("wait", bad.task(0), status=1).stderr
    assert "gave up" in yard.cli("wait", held, "--timeout", "100ms", status=1).stderr
    assert held.state == "held"


def test_why_names_the_need_the_obstacle_and_the_remedy(yard):
    assert "can ever fit" in yard.cli("submit", "--cpus", 64, "--", "true").stderr
    told = yard.cli("why", "last").stdout
    assert all(words in told for words in ("needs 64 CPUs", "w has 2 CPUs", "taskyard update 1"))
    yard.cli("update", 1, "--cpus", 1)
    yard.cli("wait", 1)
    assert "not waiting" in yard.cli("why", 1).stdout


def test_escape_codes_and_markup_are_shown_as_text(yard):
    nasty, shown = "\x1b[31m<script>\x07\r", "\\x1b[31m<script>\\x07\\r"
    yard.add_worker("v", "--cpus", 1, "--gpus", "none", "--label", f"k={nasty}")
    yard.submit(["false", nasty, "{}"], each=[nasty], name=nasty, labels={"k": nasty}).wait()
    yard.submit(["true"], labels={"other": nasty})
    for arguments in (["ls"], ["show", 1], ["workers"], ["why", 2], ["logs", 1, "--failed"], ["wait", 1]):
        done = yard.cli(*arguments, status=None, text=False)
        text = (done.stdout + done.stderr).decode()
        assert shown in text
        assert text.replace("\n", "").isprintable()
    assert yard.json("show", 1)["name"] == nasty


def test_bytes_that_are_not_utf8_survive_and_are_escaped_for_display(yard):
    folder = yard.dir / "d\udcff"
    folder.mkdir()
    script = 'printf "%s " {} "$V" "${PWD##*/}"'
    done = yard.cli(
        "run", "--each", "-", "--shell", script, input=b"\xe9\n", env={"V": "\udcfe"}, cwd=folder, text=False
    )
    assert done.stdout == b"\xe9 \xfe d\xff "
    shown = yard.cli("show", 1, "--env").stdout
    assert all(escaped in shown for escaped in ("\\xe9", "V=\\xfe", "d\\xff"))
    assert yard.json("show", 1)["tasks"][0]["item"] == "\udce9"


def test_a_terminal_that_lacks_a_character_gets_an_escape(yard):
    yard.submit(["true"], name="试")
    assert "\\u8bd5" in yard.cli("ls", env={"PYTHONIOENCODING": "latin-1"}).stdout
