import os
from pathlib import Path

import pytest

from taskyard.worker.host import tree
from taskyard.worker.preparation import cache as caches


@pytest.fixture
def cache(tmp_path):
    caches.use_root(str(tmp_path / "cache"))
    made = caches.Cache("things", max_bytes=250, max_entries=3)
    made.create()
    return made


def add(cache, key, size=1):
    with cache.building(key) as folder:
        Path(folder, "file").write_bytes(b"x" * size)
        os.chmod(folder, 0o500)
    os.utime(cache.path(key) + ".ready", (0, ord(key)))
    cache.evict(sparing=key)


def kept(cache):
    return "".join(sorted({name[0] for name in os.listdir(cache.path(""))}))


def test_the_least_recently_used_entries_go_past_either_bound(cache):
    for key in "abc":
        add(cache, key)
    os.close(cache.hold("a"))
    add(cache, "d")
    assert kept(cache) == "acd"
    add(cache, "e", 249)
    assert kept(cache) == "ae"


def test_an_entry_in_use_stays(cache):
    add(cache, "a", 200)
    held = cache.hold("a")
    os.utime(held, (0, 0))
    add(cache, "b", 200)
    assert (kept(cache), cache.discard("a")) == ("ab", False)
    os.close(held)
    add(cache, "c")
    assert kept(cache) == "bc"


def test_a_failed_build_leaves_no_entry(cache):
    with pytest.raises(KeyError), cache.building("a"):
        raise KeyError
    assert (cache.hold("a"), os.path.exists(cache.path("a"))) == (None, False)


def test_an_entry_that_a_power_failure_may_have_cut_short_is_built_again(cache, monkeypatch):
    add(cache, "a"), add(cache, "b")
    os.utime(cache.path("b") + ".ready", (0, 2**33))
    monkeypatch.setattr(tree, "boot_id", lambda: "the next boot")
    with cache.building("a") as again, cache.building("b") as not_again:
        assert (os.listdir(again), not_again) == ([], None)


def test_a_folder_that_others_can_write_to_is_refused(cache, tmp_path):
    (tmp_path / "cache").chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        cache.create()
