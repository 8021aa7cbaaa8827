"""What a task's first process is given, and what is said when it cannot start."""

import os
import signal
import sys

import pytest

from tests.rig import TASKYARD
from tests.worker.scenes import last_attempt, output_of


def environment(rig, **options):
    return dict(entry.split(b"=", 1) for entry in output_of(rig, ["env", "-0"], **options).split(b"\0")[:-1])


def script(rig, name, text, mode=0o755):
    path = rig.dir / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text)
    path.chmod(mode)


def test_arguments_reach_the_program_unchanged(shared):
    done = shared.cli("run", "--", "printf", "[%s]", "a 'b'", "", "$HOME", "*", "two\nlines")
    assert done.stdout == "[a 'b'][][$HOME][*][two\nlines]"


def test_bytes_that_are_not_utf_8_survive_in_program_directory_argument_variable_and_output_file(shared):
    folder = os.fsdecode(b"dir\xff")
    script(shared, os.fsdecode(b"dir\xff/run\xfe"), b'#!/bin/sh\nprintf "%s|" "$0" "$(pwd -P)" "$1" "$V"')
    command = ["run", "--output", b"out\xfb", "--", b"./run\xfe", b"arg\xfd"]
    shared.cli(*command, cwd=shared.dir / folder, env={"V": os.fsdecode(b"var\xfc")}, text=False)
    written = (shared.dir / folder / os.fsdecode(b"out\xfb")).read_bytes()
    assert written == b"./run\xfe|%s/dir\xff|arg\xfd|var\xfc|" % bytes(shared.dir)


def test_an_item_that_is_not_utf_8_survives(shared):
    assert output_of(shared, shell='printf "%s|" {} "$TASKYARD_ITEM"', each=[b"a\xff b"]) == b"a\xff b|a\xff b|"


def test_a_task_is_told_who_it_is(shared):
    names = ["JOB_ID", "INDEX", "ITEM", "ATTEMPT", "WORKER", "CPUS"]
    report = " ".join(f"$TASKYARD_{name}" for name in names) + " $OMP_NUM_THREADS [${CUDA_VISIBLE_DEVICES-unset}]"
    job = shared.submit(shell=f'echo "{report}"', each=["x", "y"], cpus=2, unset_env=["OMP_NUM_THREADS"])
    job.wait()
    assert job.logs().decode() == f"{job} 0 x 1 w 2 2 []\n{job} 1 y 1 w 2 2 []\n"


@pytest.mark.parametrize(
    ("options", "threads"), [({"cpus": 0.5}, b"1"), ({"cpus": 1.9}, b"1"), ({"env": {"OMP_NUM_THREADS": "7"}}, b"7")]
)
def test_omp_num_threads_is_at_least_one_and_the_users_own_if_set(shared, options, threads):
    assert environment(shared, clean_env=True, **options)[b"OMP_NUM_THREADS"] == threads


def test_a_clean_environment_has_nothing_of_the_submitter_the_worker_or_the_keepers_last_task(shared, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    assert environment(shared)[b"SECRET"] == b"1"
    output_of(shared, shell="echo {}", each=["an item"])
    names = {name for name in environment(shared, clean_env=True) if not name.startswith(b"TASKYARD_")}
    assert names == {b"PATH", b"PWD", b"PYTHONUNBUFFERED", b"CUDA_VISIBLE_DEVICES", b"OMP_NUM_THREADS"}
    assert b"an item" not in environment(shared, clean_env=True).values()


def test_a_job_submitted_from_inside_a_task_has_nothing_of_the_old_allocation(shared):
    old = {"CUDA_VISIBLE_DEVICES": "7", "SLURM_JOB_ID": "9", "SLURM_NTASKS": "4", "HOSTNAME": "old", "KEPT": "yes"}
    command = ["env", *map("=".join, old.items()), *TASKYARD, "submit", "--", "env"]
    inner = shared.client.job(int(output_of(shared, command, cpus=2, unset_env=["OMP_NUM_THREADS"])))
    inner.wait()
    seen = dict(line.partition("=")[::2] for line in inner.logs().decode().splitlines())
    assert {name: seen[name] for name in old if name in seen} == {"CUDA_VISIBLE_DEVICES": "", "KEPT": "yes"}
    assert (seen["TASKYARD_JOB_ID"], seen["OMP_NUM_THREADS"]) == (str(inner), "1")


def test_a_task_has_the_submitters_umask(shared):
    shared.spawn("run", "--output", "new/out", "--", "sh", "-c", "umask", umask=0o027).wait()
    assert shared.lines("new/out") == ["0027"]
    assert [(shared.dir / name).stat().st_mode & 0o777 for name in ("new", "new/out")] == [0o750, 0o640]


def test_stdin_is_empty(shared):
    assert output_of(shared, ["wc", "-c"]) == b"0\n"


def test_piped_stdin_arrives_whole(shared):
    data = os.urandom(3_000_000)
    assert shared.cli("run", "--", "cat", input=data, text=False).stdout == data


def test_the_program_is_the_first_that_can_run_on_the_tasks_own_path(shared):
    script(shared, "a/tool", b"#!/bin/sh\necho a", mode=0o644)
    (shared.dir / "b/tool").mkdir(parents=True)
    script(shared, "c/tool", b"#!/bin/sh\necho c")
    assert output_of(shared, ["tool"], env={"PATH": f"{shared.dir}/a:b:c"}) == b"c\n"


def test_a_script_without_a_first_line_runs_under_a_shell(shared):
    script(shared, "plain", b'echo "$1|$2"')
    assert output_of(shared, ["./plain", "a b", "c"]) == b"a b|c\n"


@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        ("no-such-program", 127, "no-such-program: it is not on the task's PATH"),
        ("./missing", 127, "./missing: No such file"),
        (b"./\xff\x1b", 127, r"./\xff\x1b: No such file"),
        ("./text", 126, "./text: Permission denied"),
        ("/usr", 126, "/usr: Permission denied"),
        ("./crlf", 127, "CRLF"),
    ],
)
def test_a_program_that_cannot_run_fails_naming_worker_and_path(shared, program, status, said):
    script(shared, "text", b"echo", mode=0o644)
    script(shared, "crlf", b"#!/bin/sh\r\necho\r\n")
    job = shared.submit([program])
    assert job.wait() == "failed"
    attempt = last_attempt(job)
    assert (attempt.cause, attempt.exit_code) == ("launch-failed", status)
    assert said in attempt.detail and "worker w" in attempt.detail


def test_a_missing_directory_fails_and_the_task_runs_nowhere_else(shared):
    (gone := shared.dir / "gone").mkdir()
    job = shared.submit(["touch", shared.dir / "ran"], cwd=gone, hold=True)
    gone.rmdir()
    job.release()
    assert job.wait() == "failed"
    attempt = last_attempt(job)
    assert attempt.exit_code == 127
    assert str(gone) in attempt.detail and "worker w" in attempt.detail
    assert not (shared.dir / "ran").exists()


def test_a_task_inherits_no_blocked_or_ignored_signal_and_no_descriptor_of_the_worker(server):
    spoil = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, signal.SIG_IGN)
os.dup2(os.open("/dev/zero", os.O_RDONLY), 77)
os.execv(sys.argv[1], sys.argv[1:])
"""
    server.add_worker("w", prefix=[sys.executable, "-c", spoil])
    masks = output_of(server, ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).split()[1::2]
    assert [{n for n in signal.valid_signals() if int(mask, 16) >> (n - 1) & 1} for mask in masks] == [set(), set()]
    assert output_of(server, ["ls", "/proc/self/fd"]).split() == [b"0", b"1", b"2", b"3"]  # the last is the listing's


def test_a_worker_started_with_its_standard_descriptors_closed_runs_tasks(server):
    server.add_worker("w", prefix=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    assert output_of(server, shell="cat; echo out") == b"out\n"
