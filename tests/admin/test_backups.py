"""Whole backups: made while the store changes, refused when damaged, and restored into either kind of store."""

import os
import shutil
import stat
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import taskyard
from taskyard.model import blob_names
from taskyard.store import code, pruning, saving, values
from taskyard.store.backends.sqlite import SqliteStore
from taskyard.store.backups import manifest, restoring, writing
from taskyard.system.home import Home, ServerOptions, account_name
from tests.access.site import Site
from tests.rig import Rig, until

VALUE = bytes(range(256)) * 4000
GATED = "echo started; until [ -e go ]; do sleep 0.05; done; echo ended"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_private(folder):
    assert [path for path in (folder, *folder.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A stopped server's rig, with `backup` in its folder. Much has happened since the backup was made.

    The backup has job 1 with output, 2 with a large result, 3 held with a snapshot, and 4 running.
    """
    with closing(Rig(tmp_path_factory.mktemp("made"))) as rig:
        site = Site(rig).start(kill_grace="7s")
        rig.add_worker("w", "--cpus", 2, "--gpus", "none")
        rig.joins = {name: site.token(name) for name in ("kept", "revoked", "rotated")}
        rig.submit(["echo", "precious"]).wait(60)
        with taskyard.Executor(client=rig.client, detach=True, snapshot=False) as pool:
            pool.submit(bytes, VALUE)
        rig.client.job(2).wait(60)
        (project := rig.dir / "project").mkdir()
        (project / "data").write_text("as submitted\n")
        subprocess.run("git init -q && git add data", shell=True, cwd=project, check=True)
        rig.cli("submit", "--hold", "--snapshot", "--", "cat", "data", cwd=project)
        (project / "data").write_text("edited\n")
        running = rig.submit(shell=GATED)
        until(running.logs)

        (rig.dir / "backup").mkdir(0o755)
        assert "wrote backup (4 jobs" in rig.cli("server", "backup", "backup").stderr
        rig.status = rig.json("server", "status")
        rig.refusals = [rig.cli("server", verb, "backup", status=None).stderr for verb in ("backup", "restore")]

        (rig.dir / "go").touch()
        assert rig.client.wait([running, rig.submit(["true"])], 60).finished
        rig.client.revoke_token("revoked")
        rig.client.rotate_token("rotated")
        site.token("new")
        rig.cli("server", "stop")
        rig.close()
        yield rig


@pytest.fixture
def backup(made, tmp_path):
    return shutil.copytree(made.dir / "backup", tmp_path / "backup")


@pytest.fixture
def home(made, tmp_path):
    """A copy of the home whose backup was made."""
    copied = shutil.copytree(made.home.path, tmp_path / "home", ignore=shutil.ignore_patterns("*.sock*"))
    return Home(copied)


def assert_everything_is_back(rig, made, next_id):
    rig.cli("server", "start")
    rig.add_worker("another", "--cpus", 2, "--gpus", "none")
    client = rig.client
    assert taskyard.Client(made.joins["revoked"]).identity().user == "revoked"  # so address and certificate are too
    assert client.config()["kill_grace"] == "7s"
    assert (client.job(1).logs(), client.job(2).results()) == (b"precious\n", [VALUE])
    assert client.job(4).logs() == b"started\n"
    client.release(3)
    client.forget("w")
    assert client.wait("3-4", 60).counts == {"succeeded": 2}
    assert (client.job(3).logs(), client.job(4).logs()) == (b"as submitted\n", b"started\nended\n")
    assert rig.submit(["true"]).id == next_id


@pytest.mark.slow
def test_a_backup_is_private_overwrites_nothing_and_is_not_restored_under_a_running_server(made):
    assert_private(made.dir / "backup")
    assert "is not empty" in made.refusals[0]
    assert "server stop" in made.refusals[1]
    disk = made.status["disk"]
    assert min(disk["database"], disk["output"], disk["code"], disk["free"]) > 0
    assert disk["output"] < len(VALUE) <= disk["values"]


@pytest.mark.slow
def test_a_restore_says_which_tokens_return_and_goes_on_after_the_last_job_id(made, backup, home):
    earlier_output = contents(Path(home.store, "output"))
    with pytest.raises(taskyard.BadInput, match="up to 5 have been used"):
        restoring.restore(backup, home, home.options(), next_job=5)
    restored = restoring.restore(backup, home, home.options())
    assert (restored.returning_tokens, restored.lost_tokens) == (["revoked", "rotated"], ["new"])
    assert (restored.next_job, restored.running_jobs) == (6, [4])
    assert contents(restored.set_aside[0] / "output") == earlier_output
    assert_private(Path(home.store))

    Path(home.store, "taskyard.db").write_bytes(b"damaged")
    restored = restoring.restore(backup, home, home.options())
    assert (restored.next_job, restored.returning_tokens) == (1_000_005, ["kept", "revoked", "rotated"])


@pytest.mark.slow
def test_a_backup_comes_back_in_another_home_moves_to_postgresql_and_back(made, backup, rig, postgresql):
    first, second, files = postgresql.new_database(), postgresql.new_database(), rig.dir / "files"
    said = rig.cli("server", "restore", backup, "--store", first, "--files", files).stderr
    assert "even if they were revoked or rotated since: kept, revoked, rotated" in said
    rig.cli("server", "start")
    rig.client.backup_everything(from_postgresql := rig.dir / "second")
    assert rig.submit(["true"], hold=True).id == 1_000_005
    rig.client.revoke_token("revoked")
    standby = Home(rig.dir / "standby")
    standby.create()
    standby.remember(ServerOptions(store=first))
    with pytest.raises(taskyard.TaskyardError, match="Stop every server"):
        restoring.restore(from_postgresql, standby, ServerOptions())
    rig.cli("server", "stop")

    with pytest.raises(taskyard.BadInput, match="already holds a store"):
        restoring.restore(from_postgresql, rig.home, rig.home.options())
    said = rig.cli("server", "restore", from_postgresql, "--store", second).stderr
    assert "their old strings work again: revoked\n" in said
    assert_everything_is_back(rig, made, 1_000_006)

    rig.client.backup_everything(third := rig.dir / "third")
    rig.cli("server", "stop")
    rig.cli("server", "restore", third, "--store", "sqlite")
    rig.cli("server", "start")
    assert (rig.client.job(1).logs(), rig.client.job(3).logs()) == (b"precious\n", b"as submitted\n")


def _flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _name_a_file_outside(path):
    path.write_text(path.read_text().replace('"output/0/1"', '"output/../../1"'))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("taskyard.db", _flip_a_byte, "taskyard.db has been altered"),
        ("output/0/1", lambda path: os.truncate(path, 3), "output/0/1 is cut short"),
        ("blobs/*", Path.unlink, "is missing"),
        ("code/*/*", _flip_a_byte, "has been altered"),
        ("server.json", Path.unlink, "server.json is missing"),
        ("manifest.json", Path.unlink, "not a whole backup"),
        ("manifest.json", lambda path: os.truncate(path, 200), "cannot be read"),
        ("manifest.json", _name_a_file_outside, "is wrong about"),
    ],
)
def test_a_damaged_backup_is_refused_before_anything_is_replaced(backup, home, pattern, damage, words):
    before = contents(home.path)
    restoring.check(backup)
    damage(next(backup.glob(pattern)))
    for attempt in (restoring.check, lambda folder: restoring.restore(folder, home, home.options())):
        with pytest.raises(taskyard.BadInput, match=words):
            attempt(backup)
    assert contents(home.path) == before


@pytest.mark.slow
def test_files_that_are_deleted_during_a_backup_are_in_it(home, tmp_path, monkeypatch):
    with closing(SqliteStore(home.store)) as store:
        before, copy_database = contents(store.folder), store.backup

        def copy_database_and_prune(path):
            copy_database(path)
            pruning.mark(store, float("inf"))
            while pruning.sweep(store):
                pass

        monkeypatch.setattr(store, "backup", copy_database_and_prune)
        folder = tmp_path / "backup"
        assert writing.write(store, ServerOptions(), folder).missing_files == 0
        kept = {name: data for name, data in contents(folder).items() if "/" in name}
        assert {"output/0/1", "output/0/4"} < kept.keys()
        assert VALUE in b"".join(kept.values())
        assert kept.items() <= before.items()
        assert {name for name in contents(store.folder) if "/" in name and not name.startswith("code/")} == set()
    restoring.check(folder)


def test_a_value_that_is_freed_during_a_backup_is_not_written_over(tmp_path, monkeypatch):
    with closing(SqliteStore(tmp_path / "store")) as store:
        (blob := values.blob_path(store, blob_names.results_segment("a secret", is_synced=False))).parent.mkdir()
        blob.write_bytes(VALUE)
        store.recycler = SimpleNamespace(keep=lambda names: pytest.fail("it was offered for recycling"))
        with store.writing() as db:
            columns = "id, user, name, queue, state, counts, open, submitted_at"
            db.execute(f"INSERT INTO jobs ({columns}) VALUES (1, '', '', '', '', '', 1, 0)")
            values.hold_for_futures(db, 1, 0, blob.name)
        copy_database = store.backup

        def copy_database_and_release(path):
            copy_database(path)
            saving.commit(store, saving.Batch(values=values.ValueChanges(released=[(1, None)])), 0)

        monkeypatch.setattr(store, "backup", copy_database_and_release)
        writing.write(store, ServerOptions(), tmp_path / "backup")
    assert (blob.exists(), (tmp_path / "backup/blobs" / blob.name).read_bytes()) == (False, VALUE)


@pytest.mark.slow
def test_a_backup_reports_lost_files_and_leaves_nothing_when_it_fails(home, tmp_path, monkeypatch):
    with closing(SqliteStore(home.store)) as store:
        os.truncate(store.folder / "output/0/1", 2)
        next(code.folder_of(store, account_name()).iterdir()).unlink()
        assert writing.write(store, ServerOptions(), tmp_path / "lacking").missing_files == 2
        with pytest.raises(taskyard.BadInput, match="inside the store"):
            writing.write(store, ServerOptions(), store.folder / "output/backup")

        def fail(folder):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(manifest, "sync_all", fail)
        with pytest.raises(taskyard.TaskyardError, match="No space left"):
            writing.write(store, ServerOptions(), tmp_path / "failed")
        assert not (tmp_path / "failed").exists()


def test_the_way_to_back_up_and_restore_that_the_first_release_gave_still_works(yard):
    yard.submit(["echo", "precious"]).wait(60)
    script = """
        store=$TASKYARD_HOME/store
        mkdir backup && taskyard server backup backup/taskyard.db && cp -a "$store/output" backup/
        taskyard server stop --drain && mv "$store" "$store.old" && cp -a backup "$store" && taskyard logs last
    """
    assert subprocess.check_output(["sh", "-ec", script], cwd=yard.dir, env=yard.env) == b"precious\n"
