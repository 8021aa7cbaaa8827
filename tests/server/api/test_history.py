"""Pruning, backups, and stores that cannot be used."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from taskyard.model.errors import BadInput, NotFound, TaskyardError
from tests.rig import kill, until
from tests.server.scripts import GATED


def files_holding(folder, secret):
    return [path.name for path in Path(folder).rglob("*") if path.is_file() and secret in path.read_bytes()]


def test_prune_leaves_no_trace_of_output_environment_or_items(yard):
    secrets = [b"secret-variable", b"secret-item", b"SECRET-ITEM"]
    job = yard.submit(shell="echo {} | tr a-z A-Z", each=["secret-item"], env={"TOKEN": "secret-variable"})
    kept = yard.submit(["echo", "kept"], hold=True)
    assert job.wait(60) == "succeeded"
    assert all(files_holding(yard.home.store, secret) for secret in secrets)
    assert yard.client.prune("0s") == 1
    assert [files_holding(yard.home.store, secret) for secret in secrets] == [[], [], []]
    assert [each.id for each in yard.client.jobs(all=True)] == [kept.id]
    kept.release()
    assert kept.wait(60) == "succeeded"


def test_the_outcome_of_a_pruned_job_still_counts(yard):
    good, bad, gate = yard.submit(["true"]), yard.submit(["false"]), yard.submit(["true"], hold=True)
    waiting = yard.submit(["true"], after=[good, gate], after_any=bad)
    yard.client.wait([good, bad])
    assert yard.client.prune("0s") == 2
    kill(yard.server_pid)
    yard.start(worker=False)

    assert "pruned" in yard.cli("show", good).stdout
    assert {each.job: each.pruned for each in waiting.show().dependencies} == {1: True, 2: True, 3: False}
    with pytest.raises(NotFound, match="pruned"):
        bad.retry()
    gate.release()
    later = [yard.submit(["true"], **need) for need in ({"after": good}, {"after": bad}, {"after_any": bad})]
    assert [job.wait(60) for job in (waiting, *later)] == ["succeeded", "succeeded", "skipped", "succeeded"]


def test_the_id_of_a_pruned_job_is_never_given_again(rig):
    rig.start(worker=False)
    rig.submit(["true"]).cancel()
    assert rig.client.prune("0s") == 1
    rig.cli("server", "restart")
    assert rig.submit(["true"]).id == 2


@pytest.mark.slow
def test_keep_finished_prunes_finished_jobs_only(yard):
    held, done = yard.submit(["true"], hold=True), yard.submit(["true"])
    yard.client.config(keep_finished="1s")
    until(lambda: done.show().pruned, "the job to be pruned")
    assert not held.show().pruned


def test_a_retry_restores_dependents_that_had_left_memory(yard):
    parent = yard.submit(["test", "-e", "mended"])
    child = yard.submit(["true"], after=parent)
    grandchild = yard.submit(["true"], after=child)
    assert grandchild.wait(60) == "skipped"
    yard.cli("server", "restart")
    (yard.dir / "mended").touch()
    parent.retry()
    assert grandchild.wait(60) == "succeeded"


def test_a_backup_restores_the_jobs_and_settings_of_its_moment(yard):
    done, held = yard.submit(["echo", "kept"]), yard.submit(["echo", "later"], hold=True)
    done.wait(60)
    yard.client.config(kill_grace="7s")
    yard.cli("server", "backup", "copy.db")
    with pytest.raises(BadInput, match="exists"):
        yard.client.backup(yard.dir / "copy.db")
    assert yard.submit(["echo", "forgotten"]).wait(60) == "succeeded"
    yard.cli("server", "stop")
    shutil.copy(yard.dir / "copy.db", Path(yard.home.store, "taskyard.db"))

    yard.start(worker=False)
    assert [job.id for job in yard.client.jobs(all=True)] == [done.id, held.id]
    assert yard.client.config()["kill_grace"] == "7s"
    held.release()
    new = yard.submit(["echo", "new"])
    assert yard.client.wait([held, new], 60).counts == {"succeeded": 2}
    assert [job.logs() for job in (done, held, new)] == [b"kept\n", b"later\n", b"new\n"]
    assert yard.client.prune("0s") == 3


def test_a_task_that_ran_during_the_backup_is_not_taken_for_unstarted(yard):
    job = yard.submit(shell=GATED, rerun="never")
    yard.wait_for(job, "running")
    yard.client.backup(yard.dir / "copy.db")
    (yard.dir / "go").touch()
    job.wait(60)
    yard.cli("server", "stop")
    shutil.copy(yard.dir / "copy.db", Path(yard.home.store, "taskyard.db"))
    yard.start(worker=False)
    assert job.wait(30) == "lost"
    assert yard.submit(["true"]).wait(60) == "succeeded"
    assert len(yard.lines("started")) == 1


def test_a_backup_that_cannot_be_written_leaves_nothing(rig):
    rig.start(worker=False)
    with pytest.raises(TaskyardError, match="No such file"):
        rig.client.backup(rig.dir / "missing" / "copy.db")
    assert list(rig.dir.iterdir()) == []


def test_a_store_from_a_newer_release_is_refused_and_left_as_it_is(rig):
    rig.start(worker=False).submit(["true"])
    rig.cli("server", "stop")
    with closing(sqlite3.connect(Path(rig.home.store, "taskyard.db"))) as db:
        db.execute("PRAGMA user_version = 999")

    def contents():
        return {path: path.is_dir() or path.read_bytes() for path in Path(rig.home.store).rglob("*")}

    before = contents()
    complaint = rig.cli("ls", status=1).stderr
    assert "format 999" in complaint
    assert "Upgrade" in complaint
    assert len(complaint.splitlines()) <= 2
    assert contents() == before
