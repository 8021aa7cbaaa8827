"""The stores that releases have written open whole. Until a release is out, `make kept-stores` writes its own anew."""

import json
import tarfile
from contextlib import closing

import pytest

import taskyard
from taskyard.store.backends.sqlite import SqliteStore
from tests.store.keeping import KEPT, everything


def unpack(path, folder):
    with tarfile.open(path) as archive:  # Debian 12's Python has no `filter`, and later ones want it
        archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))


def known_part(now, then):
    """Later releases may say more."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: known_part(now[name], then[name]) for name in now.keys() & then.keys()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(known_part, now, then))
    return now


def test_this_release_has_its_stores():
    assert len(list(KEPT.glob(f"{taskyard.__version__}-*"))) == 2, "run `make kept-stores`"


@pytest.mark.parametrize("path", sorted(KEPT.glob("*-sqlite.*")), ids=lambda path: path.name)
def test_the_migrations_bring_it_to_the_schema_of_a_new_store(path, tmp_path):
    def schema(folder):
        with closing(SqliteStore(folder)) as store, store.reading() as db:
            return sorted(db.execute("SELECT name, sql FROM sqlite_master").fetchall())

    unpack(path, tmp_path)
    assert schema(tmp_path / "store") == schema(tmp_path / "new"), "if it is unreleased, run `make kept-stores`"


@pytest.mark.parametrize("path", sorted(KEPT.iterdir()), ids=lambda path: path.name)
def test_a_server_gives_everything_back_and_carries_on(path, rig, request, tmp_path):
    unpack(path, kept := tmp_path / "kept")
    rig.home.create()
    (kept / "store").rename(rig.home.store)
    store, said = "sqlite", json.loads((kept / "said.json").read_text())
    if (kept / "dump.sql").exists():
        postgresql = request.getfixturevalue("postgresql")
        store = postgresql.new_database()
        postgresql.run("psql", store, "--set=ON_ERROR_STOP=1", "--no-psqlrc", f"--file={kept / 'dump.sql'}")
    rig.cli("server", "start", "--no-worker", "--store", store)

    assert known_part(everything(rig.client), said["everything"]) == said["everything"]

    alice = taskyard.Client(f"unix:{rig.home.socket}#{said['token']}")
    jobs = {job.name: alice.job(job.id) for job in alice.jobs(all=True)}
    assert alice.submit(["true"], hold=True).id == max(job.id for job in jobs.values()) + 1
    rig.client.forget("box")
    rig.add_worker("new", "--shared", "--no-shared-files", "--cpus", 2, "--gpus", "none")
    jobs["held"].release()
    assert [(jobs[name].wait(60), jobs[name].logs()) for name in ("held", "waiting", "running")] == [
        ("succeeded", b"a b given\nc given\n"),
        ("succeeded", b"after\n"),
        ("succeeded", b"begun\n"),
    ]
    if not path.name.startswith("0.1.0"):
        snapshot = rig.client.job(jobs["snapshot"].id)
        snapshot.release()
        assert (snapshot.wait(60), snapshot.logs()) == ("succeeded", b"as submitted\nwith changes\n")
