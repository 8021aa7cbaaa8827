import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import taskyard
from taskyard.client.submission.surroundings import directory, environment


def test_a_client_starts_the_server_once_for_all_its_threads(rig, monkeypatch, capsys):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    with taskyard.Client() as client, ThreadPoolExecutor(8) as threads:
        jobs = list(threads.map(lambda n: client.submit(["echo", n]), range(8)))
        assert client.wait(jobs).counts == {"succeeded": 8}
    assert [job.logs() for job in jobs] == [b"%d\n" % n for n in range(8)]
    assert capsys.readouterr().err.count("started a local server") == 1


def test_python_values_stand_for_the_options(yard):
    for options, printed in [
        ({"each": (Path(name) for name in ("a b", "c"))}, b"a b\nc\n"),
        ({"each": [b"\xff", 0.5]}, b"\xff\n0.5\n"),
        ({"array": range(6, 0, -2)}, b"2\n4\n6\n"),
        ({"array": [9, 1]}, b"1\n9\n"),
        ({"array": "3", "time": timedelta(hours=1), "mem": "64M", "on": "w", "after": []}, b"3\n"),
    ]:
        job = yard.submit(["echo", "{}"], **options)
        assert (job.wait(), job.logs()) == ("succeeded", printed)
    job = yard.submit(["echo", "{lr}", "{seed}"], table=[{"lr": 0.1, "seed": 1}, {"seed": 2, "lr": 0.2}])
    assert (job.wait(), job.logs()) == ("succeeded", b"0.1 1\n0.2 2\n")


def test_a_job_can_be_controlled_and_stands_for_its_id(yard):
    job = yard.submit(shell="echo {} >&2; exit {}", array="0-1", hold=True)
    follower = yard.submit(["true"], after=job.task(0))
    assert {yard.client.job(job.id), yard.client.job("1")} == {job}
    assert yard.client.job("last") == follower != job
    with pytest.raises(TimeoutError, match="still held"):
        job.wait(timeout=0.05)
    assert job.why().reasons[0].code == "held"
    assert job.update(priority="high").changed == job.release().changed == 2
    assert (job.wait(), job.task(0).state, follower.wait()) == ("failed", "succeeded", "succeeded")
    assert job.task(1).logs("stderr") == b"1\n"
    assert job.retry().changed == 1
    job.wait()
    assert len(job.show(failed=True).tasks[0].attempts) == 2
    assert yard.client.usage(timedelta(days=1)).rows
    assert yard.client.prune(timedelta(0)) == 2
    with pytest.raises(taskyard.NotFound):
        yard.client.job(99)


def test_waiting_for_last_keeps_to_the_job_that_it_first_named(yard):
    first = yard.submit(["true"], hold=True)

    def submit_another(progress):
        if first.state == "held":
            yard.submit(["true"], hold=True)
            first.release()

    assert yard.client.wait("last", on_progress=submit_another).jobs == [first.id]


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("echo hi", {}, "shell=STRING"),
        (Path("/bin/true"), {}, "takes a list"),
        (["true"], {"each": "files.txt"}, "takes a list"),
        (["true"], {"each": []}, "nothing to run"),
        (["true"], {"array": range(0)}, "holds no index"),
        (["true"], {"memory": "4G"}, "unknown field `memory`"),
        (["true"], {"mem": 4096}, "has no unit"),
        (["true"], {"cpus": "two"}, "cpus"),
        (["true"], {"after": [None]}, "names no job"),
        (["true"], {"env": ["A=1"]}, "env takes a dict"),
        (["true"], {"table": [{"a": 1}, {"b": 2}]}, "same keys"),
        (["echo", "a\0b"], {}, "NUL"),
    ],
)
def test_a_mistake_is_refused_without_a_server(rig, command, options, cause):
    with pytest.raises(taskyard.BadInput, match=cause):
        rig.client.submit(command, **options)


def test_a_client_that_may_not_start_a_server_says_so(rig):
    for client in (rig.client, taskyard.Client(f"unix:{rig.home.socket}", home=rig.home.path)):
        with pytest.raises(taskyard.Unavailable, match="no server answers"):
            client.jobs()
    assert not os.path.exists(rig.home.path)


@pytest.mark.slow
def test_a_client_can_be_told_to_leave_a_stopped_server_alone(rig, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)
    rig.start(worker=False)
    reviving, other = taskyard.Client(), taskyard.Client(revive=False)
    assert reviving.jobs() == other.jobs() == []
    rig.cli("server", "stop")
    with pytest.raises(taskyard.Unavailable, match="was stopped"):
        other.jobs()
    assert rig.server_pid is None
    assert reviving.status().pid == rig.server_pid


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"CUDA_VISIBLE_DEVICES": "7", "SLURM_JOB_ID": "1", "TASKYARD_INDEX": "3", "HOSTNAME": "a"}, {}),
        ({"SLURM_CONF": "/c", "OMP_NUM_THREADS": "8"}, {"SLURM_CONF": "/c", "OMP_NUM_THREADS": "8"}),
        ({"OMP_NUM_THREADS": "2", "TASKYARD_THREADS": "2"}, {}),
        ({"TASKYARD_HOME": ""}, {"TASKYARD_HOME": ""}),
    ],
)
def test_variables_of_the_submitters_own_allocation_are_dropped(monkeypatch, given, kept):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert {name: value for name, value in environment().items() if name in given} == kept


def test_the_directory_keeps_the_links_in_its_name_unless_that_name_is_stale(monkeypatch, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "link")
    monkeypatch.setenv("PWD", str(tmp_path / "link"))
    assert directory("sub") == f"{tmp_path}/link/sub"
    monkeypatch.setenv("PWD", "/")
    assert directory() == f"{tmp_path}/real"
    (tmp_path / "real").rmdir()
    with pytest.raises(taskyard.BadInput, match="has been deleted"):
        directory()
