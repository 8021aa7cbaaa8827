"""The rules by which a file is kept for recycling, and taken by a writer."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from taskyard.model import blob_names
from taskyard.pickling import mappings, recycling
from taskyard.pickling.recycling import LEAST_BYTES, RecycledFiles
from taskyard.store import recycler, space
from tests.rig import needs, until
from tests.worker.scenes import OWN_MOUNTS


class Scene:
    """A store's folder with its recycler."""

    def __init__(self, folder):
        (folder / "blobs").mkdir()
        self.blobs, self.folder = folder / "blobs", folder / recycling.FOLDER
        self.recycler = recycler.Recycler(folder, min_free_disk=0)

    def blob(self, size=LEAST_BYTES, *, is_synced=False, mode=recycling.MODE):
        path = self.blobs / blob_names.results_segment(os.urandom(8).hex(), is_synced=is_synced)
        path.write_bytes(bytes(size))
        path.chmod(mode)
        return path

    def keeps(self, path):
        return not self.recycler.keep([path.name])

    def can_take(self, size=LEAST_BYTES):
        if taken := RecycledFiles(str(self.folder)).take(size):
            os.close(taken.descriptor)
        return bool(taken)


@pytest.fixture
def scene(tmp_path):
    needs_recycling(tmp_path)
    return Scene(tmp_path)


def needs_recycling(folder):
    if not recycler._leases_see_mappings(str(folder)) or space.free_bytes(folder) < 5 * 2**30:
        pytest.skip("the temporary folder's file system does not allow recycling")


@pytest.mark.parametrize("use", ["mapped", "open", "linked"])
def test_a_file_is_taken_only_once_nothing_uses_it(scene, use):
    path, link = scene.blob(), scene.blobs / "link"
    with open(recycling.open_segment(path), "rb") as file:
        view = mappings.private_view(file.fileno(), LEAST_BYTES) if use == "mapped" else None
        if use == "linked":
            os.link(path, link)
        if use != "open":
            file.close()
        assert scene.keeps(path) and not path.exists()
        assert not scene.can_take()
    del view
    link.unlink(missing_ok=True)
    assert [scene.can_take(4 * LEAST_BYTES), scene.can_take(), scene.can_take()] == [False, True, False]


def test_a_file_that_another_account_could_read_is_never_taken(scene):
    with open(path := scene.blob(), "rb") as file:
        assert scene.keeps(path)
        os.fchmod(file.fileno(), 0o644)
    assert not scene.can_take()


def test_a_reader_refuses_a_file_that_was_recycled_while_it_was_being_opened(scene, monkeypatch):
    path, real_open = scene.blob(), os.open
    monkeypatch.setattr(os, "open", lambda *arguments: (real_open(*arguments), scene.keeps(path))[0])
    with pytest.raises(FileNotFoundError):
        recycling.open_segment(path)


def test_only_large_unsynced_files_of_local_writers_are_kept_and_only_so_many(scene):
    assert not any(map(scene.keeps, [scene.blob(1000), scene.blob(is_synced=True), scene.blob(mode=0o600)]))
    paths = [scene.blob() for _ in range(12)]
    for path in paths:
        os.truncate(path, recycler.MOST_BYTES // 10)
    assert len(scene.recycler.keep(path.name for path in paths)) >= 2
    assert 0 < sum(path.stat().st_size for path in scene.folder.iterdir()) <= recycler.MOST_BYTES


def test_files_of_another_size_make_way_when_the_folder_is_full(scene):
    scene.recycler._most_bytes = 8 * LEAST_BYTES
    assert [scene.keeps(scene.blob()) for _ in range(9)] == [True] * 8 + [False]
    assert not scene.keeps(scene.blob(9 * LEAST_BYTES))
    assert scene.keeps(scene.blob(4 * LEAST_BYTES))
    assert sorted(path.stat().st_size // LEAST_BYTES for path in scene.folder.iterdir()) == [1, 1, 1, 1, 4]


def test_a_new_file_does_not_inherit_the_age_of_a_deleted_one_with_its_inode_number(scene, monkeypatch):
    os.link(path := scene.blob(), twin := path.with_name("twin"))
    assert scene.keeps(path)
    monkeypatch.setattr(recycler, "KEEP_SECONDS", -1)
    scene.recycler.tend()
    monkeypatch.setattr(recycler, "_LIFETIME_SECONDS", 0)
    assert scene.keeps(twin.rename(path))


def test_a_file_is_not_used_for_so_long_that_it_would_be_written_to_disk(scene, monkeypatch):
    path = scene.blob()
    assert scene.keeps(path)
    next(scene.folder.iterdir()).rename(path)
    monkeypatch.setattr(recycler, "_LIFETIME_SECONDS", 0)
    assert not scene.keeps(path)


def test_a_low_disk_gets_its_space_back_and_keeps_nothing(scene):
    assert scene.keeps(scene.blob())
    assert scene.recycler.needs_tending(min_free_disk=space.free_bytes(scene.folder))
    scene.recycler.tend()
    assert not any(scene.folder.iterdir()) and not scene.keeps(scene.blob())


def _take_and_give_back(folder, number):
    """Take files as fast as possible, and exit with an error if another process writes to one meanwhile."""
    recycling._LISTING_SECONDS, files, mark, count = 0, RecycledFiles(folder), bytes([number]) * 4096, 0
    while count < 300:
        if taken := files.take(LEAST_BYTES):
            os.pwrite(taken.descriptor, mark, 0)
            os.sched_yield()
            assert os.pread(taken.descriptor, len(mark), 0) == mark
            os.close(taken.descriptor)
            os.rename(taken.path, f"{folder}/{recycling.name_for(LEAST_BYTES)}")
            count += 1


def test_writers_that_compete_never_share_a_file_and_survive_each_others_leases(scene):
    assert scene.keeps(scene.blob()) and scene.keeps(scene.blob())
    spawn = multiprocessing.get_context("spawn")
    writers = [spawn.Process(target=_take_and_give_back, args=(str(scene.folder), number)) for number in range(3)]
    try:
        for writer in writers:
            writer.start()
        until(lambda: not any(writer.is_alive() for writer in writers), "the writers to end")
        assert [writer.exitcode for writer in writers] == [0, 0, 0]
    finally:
        for writer in writers:
            if writer.is_alive():
                writer.kill()


def test_on_overlayfs_a_mapped_file_is_never_taken(tmp_path):
    mount = "mount -t tmpfs x . && cd $PWD && mkdir l u w m && mount -t overlay x -o lowerdir=l,upperdir=u,workdir=w m"
    needs(not subprocess.run([*OWN_MOUNTS, "sh", "-c", mount], cwd=tmp_path).returncode, "the right to mount overlayfs")
    check = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[3])!r})
from {__name__} import *
recycler.MOST_BYTES = LEAST_BYTES
scene = Scene(Path("m"))
with open(path := scene.blob(), "rb") as file:
    view = mappings.private_view(file.fileno(), LEAST_BYTES)
print(scene.keeps(path) and scene.can_take())
"""
    command = [*OWN_MOUNTS, "sh", "-c", f'{mount} && exec "$@"', "sh", sys.executable, "-c", check]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "False\n"
