"""What Taskyard promises, each shown on real processes."""

import os
import random
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, count

import pytest

from taskyard.client.daemon import local
from taskyard.model.errors import Unavailable
from tests.rig import is_alive, kill, needs, until
from tests.server.scripts import GATED, await_file


def crash_and_start(rig):
    kill(rig.server_pid)
    rig.start(worker=False)


def test_1_every_acknowledged_job_survives_a_kill_of_the_server(rig):
    rig.start(worker=False)
    acknowledged = {}

    def submit_until_told(thread):
        for number in count():
            if (rig.dir / "stop").exists():
                return
            try:
                name = f"{thread}-{number}"
                acknowledged[name] = rig.submit(["true"], name=name).id
            except Unavailable:
                until(lambda: rig.server_pid, "the next server")

    with ThreadPoolExecutor() as pool:
        submitters = [pool.submit(submit_until_told, thread) for thread in range(3)]
        try:
            for _ in range(3):
                goal = len(acknowledged) + 30
                until(lambda goal=goal: len(acknowledged) > goal, "more submissions")
                crash_and_start(rig)
        finally:
            (rig.dir / "stop").touch()
        for submitter in submitters:
            submitter.result()
    assert sorted((job.name, job.id) for job in rig.client.jobs(all=True)) == sorted(acknowledged.items())


def test_1_the_disk_is_synced_before_a_job_is_acknowledged_and_before_output_is_named(rig, tmp_path):
    needs(shutil.which("strace"), "the Debian package strace")
    trace = tmp_path / "trace"
    calls = "trace=fsync,fdatasync,write,writev,pwrite64,sendto,sendmsg"
    # With -z a call is written down when it has returned.
    tracer = rig.spawn("server", "run", "--no-worker", prefix=["strace", "-fyz", "-s4200", "-e", calls, "-o", trace])
    until(lambda: local.status(rig.home).running, "the server")
    job = rig.submit(["echo", "some-output"], name="a-telling-name")
    rig.client.config(max_memory_percent=100)
    rig.add_worker("w", "--cpus", 1, "--gpus", "none")
    assert job.wait(60) == "succeeded"
    os.kill(rig.server_pid, signal.SIGTERM)
    tracer.wait(60)

    lines = trace.read_text().splitlines()

    def first(pattern, after=0):
        return next((at for at in range(after, len(lines)) if re.search(pattern, lines[at])), len(lines))

    job_written = first(r"pwrite64\(.*db-wal>.*a-telling-name")
    answered = first(r"<(socket|UNIX).*notices")
    assert job_written < first(r"sync\(.*db-wal>", job_written) < answered < len(lines)
    output_written = first(r"write\(.*/output/0/1>.*some-output")
    committed = first(r"pwrite64\(.*db-wal>", output_written)
    assert first(r"sync\(.*/output/0/1>", output_written) < committed < len(lines)
    assert first(r"sync\(.*/output/0>", output_written) < committed


def test_2_a_task_carries_on_while_the_server_is_down_and_its_result_arrives_later(yard):
    job = yard.submit(shell=f"echo before; {GATED}; seq 200000; exit 3")
    (pid,) = until(lambda: yard.lines("started"))
    kill(yard.server_pid)
    (yard.dir / "go").touch()
    until(lambda: not is_alive(int(pid)), "the task to end with no server")
    yard.start(worker=False)
    assert job.wait(60) == "failed"
    assert job.show().tasks[0].exit_code == 3
    assert job.logs().split() == [b"before", b"done", *(b"%d" % n for n in range(1, 200_001))]


@pytest.mark.slow
def test_3_and_7_every_task_runs_once_and_output_is_whole_while_the_server_is_killed_at_random(rig):
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("w", "--cpus", 3, "--gpus", "none")
    chatter = "n=0; until [ -e go ]; do seq $((n + 1)) $((n + 100)); n=$((n + 100)); sleep 0.01; done; echo $n > last"
    long = rig.submit(shell=chatter)
    rig.wait_for(long, "running")
    many = rig.submit(shell="echo {} >> f; echo {}", array="1-2000", rerun="never")
    unfinished_at_kill = 0
    for lines in sorted(random.Random(3).sample(range(1, 1800), 10)):
        until(lambda lines=lines: len(rig.lines("f")) >= lines, f"{lines} tasks")
        kill(rig.server_pid)
        unfinished_at_kill += len(rig.lines("f")) < 2000
        rig.start(worker=False)
    assert many.wait(120) == "succeeded"
    (rig.dir / "go").touch()
    assert long.wait(60) == "succeeded"

    assert unfinished_at_kill >= 3
    assert sorted(map(int, rig.lines("f"))) == list(range(1, 2001))
    assert list(map(int, many.logs().split())) == list(range(1, 2001))
    assert {len(task.attempts) for task in many.show(tasks=None).tasks} == {1}
    assert list(map(int, long.logs().split())) == list(range(1, int(rig.lines("last")[0]) + 1))


def test_3_a_retry_begins_only_when_all_of_the_last_attempt_has_ended(yard):
    # The daemon keeps the lock, so an attempt that began beside it would exit with 9.
    script = "exec 8> lock; flock -n 8 || exit 9; setsid sleep 999 & exit 1"
    job = yard.submit(shell=script, retries=1)
    assert job.wait(60) == "failed"
    crash_and_start(yard)
    assert yard.submit(["true"], cpus=2).wait(60) == "succeeded"
    assert [attempt.exit_code for attempt in job.show().tasks[0].attempts] == [1, 1]


@pytest.mark.parametrize("end", ["exit", "cancel", "time limit"])
def test_4_resources_are_given_away_only_when_the_whole_tree_has_ended(yard, end):
    yard.client.config(kill_grace="500ms")
    daemon = "(setsid sh -c 'trap \"\" TERM; echo $$ > daemon; exec sleep 999' &)"
    limit = "2s" if end == "time limit" else None
    first = yard.submit(shell=f"{daemon}; {await_file('go')}", cpus=2, time=limit)
    (pid,) = until(lambda: yard.lines("daemon"))
    heir = yard.submit(shell=f"! kill -0 {pid}", cpus=2)
    if end == "exit":
        (yard.dir / "go").touch()
    elif end == "cancel":
        first.cancel()
    assert first.wait(60) == {"exit": "succeeded", "cancel": "cancelled", "time limit": "timed-out"}[end]
    assert not is_alive(int(pid))
    assert heir.wait(60) == "succeeded"


@pytest.mark.slow
def test_5_no_resource_is_given_away_twice_even_across_kills_of_the_server(rig):
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("w", "--cpus", 4, "--mem", "1G", "--gpus", "none", "--resource", "licence=2")
    room = {"cpus": 4, "mem": 1024, "licence": 2}
    chance = random.Random(5)
    jobs = []
    for _ in range(24):
        cpus, mem, licence = chance.randint(1, 3), chance.choice([100, 300, 600]), chance.randint(1, 2)
        note = f"echo {cpus} {mem} {licence} >> use; sleep 0.03; echo -{cpus} -{mem} -{licence} >> use"
        jobs.append(rig.submit(shell=note, array="1-4", cpus=cpus, mem=f"{mem}M", resources={"licence": licence}))
    for lines in (40, 90, 140):
        until(lambda lines=lines: len(rig.lines("use")) >= lines)
        crash_and_start(rig)
    assert rig.client.wait(jobs, 120).counts == {"succeeded": 96}
    changes = zip(*(map(int, line.split()) for line in rig.lines("use")), strict=True)
    peaks = dict(zip(room, (max(accumulate(column)) for column in changes), strict=True))
    assert all(peaks[name] <= room[name] for name in room), peaks
    assert peaks["cpus"] == 4


def test_6_every_waiting_task_has_a_reason(yard):
    hog = yard.submit(shell=GATED, cpus=2)
    yard.wait_for(hog, "running")
    asks = {
        "busy": {},
        "too-big": {"cpus": 64},
        "unknown-resource": {"resources": {"licence": 1}},
        "no-eligible-worker": {"labels": {"disk": "ssd"}},
        "dependency": {"after": hog},
        "held": {"hold": True},
    }
    jobs = {code: yard.submit(["true"], **options) for code, options in asks.items()}
    listed = {job.id: job.reason for job in yard.client.jobs()}
    for code, job in jobs.items():
        reason = job.why().reasons[0]
        assert reason.code == listed[job.id] == code
        assert reason.message


@pytest.mark.parametrize("script", ["true", "sleep 0.0$(( {} % 7 + 3 ))"])
def test_6_a_wide_task_starts_amid_an_endless_stream_of_narrow_ones(yard, script):
    gate = yard.submit(["true"], hold=True)
    wide = yard.submit(["true"], cpus=2, after=gate)
    stream = yard.submit(shell=script, array="1-10000000")
    until(lambda: stream.show(tasks=0).counts.get("succeeded", 0) > 10, "the stream to flow")
    gate.release()
    assert wide.wait(60) == "succeeded"
    done = stream.show(tasks=0).counts["succeeded"]
    until(lambda: stream.show(tasks=0).counts["succeeded"] > done + 10, "the stream to flow again")


def test_6_a_wide_task_starts_while_narrow_jobs_keep_coming(yard):
    def keep_the_queue_full():
        while sum(job.state == "waiting" for job in yard.client.jobs()) < 5:
            yard.submit(["sleep", next(lengths)])

    lengths = (0.1 + number % 5 / 30 for number in count())
    keep_the_queue_full()
    wide = yard.submit(["true"], cpus=2)
    until(lambda: keep_the_queue_full() or wide.state == "succeeded", "the wide task")


def test_7_output_is_kept_as_bytes_until_someone_prunes_it(yard):
    noise = random.Random(7).randbytes(5_000_000)
    (yard.dir / "noise").write_bytes(noise)
    job = yard.submit(shell=r"cat noise; printf '\200\0\302' >&2; sleep 0.3; printf '\251' >&2")
    assert job.wait(60) == "succeeded"
    crash_and_start(yard)
    assert yard.cli("logs", job, text=False).stdout == noise
    assert job.logs("stderr") == b"\200\0\302\251"
    assert yard.client.prune("1h") == 0
    assert job.logs() == noise
    assert yard.client.prune("0s") == 1
    assert "pruned" in yard.cli("logs", job, status=1).stderr
