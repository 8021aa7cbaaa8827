"""The capacity that a worker finds for itself, on made-up trees of control groups."""

import os
import random
import socket

import pytest

from taskyard.worker.host.hardware import Hardware
from taskyard.worker.options import WorkerOptions

GIB = 2**30
V2 = "0::/user/job\n"
V1 = "5:memory:/user/job\n4:cpu,cpuacct:/user/job\n3:cpuset:/other\n0::/\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 8 cores and 64 GiB, of which 2 are free and 56 are file cache."""
    sizes = {"MemTotal": 64, "MemFree": 2, "MemAvailable": 56, "Buffers": 0, "Cached": 56, "Shmem": 0}
    sizes |= {"Active": 30, "Inactive": 30, "SwapFree": 4}

    def make(membership, files, cores=8, **options):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
        files["proc/meminfo"] = "\n".join(f"{name}: {size * 2**20} kB" for name, size in sizes.items())
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{str(text).rstrip()}\n" if text else "")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
        options = WorkerOptions(home=str(tmp_path), socket="", name="w", gpus=[], **options)
        os.makedirs(options.spool, exist_ok=True)
        return Hardware(options, 1, tmp_path)

    return make


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


CPU_CASES = {
    "no control groups": ("", {}, 8),
    "v2 with no limit": (V2, {"user/job/cpu.max": "max 100000"}, 8),
    "v2 under one CPU": (V2, {"user/job/cpu.max": "50000 100000"}, 1),
    "v2 with a fraction": (V2, {"user/job/cpu.max": "250000 100000"}, 2.5),
    "v2 with a stricter parent": (V2, {"user/job/cpu.max": "600000 100000", "user/cpu.max": "150000 50000"}, 3),
    "v2 above the cores": (V2, {"user/job/cpu.max": "1600000 100000"}, 8),
    "v2 in a container": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "v2 of a sibling": (V2, {"user/other/cpu.max": "200000 100000"}, 8),
    "v1 with no limit": (V1, v1_quota("cpu,cpuacct/user/job", -1), 8),
    "v1 with a stricter parent": (V1, v1_quota("cpu,cpuacct/user/job", -1) | v1_quota("cpu,cpuacct/user", 400000), 4),
    "v1 in a container": (V1, v1_quota("cpu", 300000), 3),
}


@pytest.mark.parametrize(("membership", "files", "cpus"), CPU_CASES.values(), ids=CPU_CASES)
def test_cpus_are_the_least_of_the_limits_and_at_least_one(machine, membership, files, cpus):
    assert machine(membership, files).offer.cpus == cpus * 1000


MEMORY_CASES = {
    "v2 with no limit": (V2, {"user/job/memory.max": "max"}, 64),
    "v2 with a stricter parent": (V2, {"user/job/memory.max": 8 * GIB, "user/memory.max": 4 * GIB}, 4),
    "v1 with no limit": (V1, {"memory/user/job/memory.limit_in_bytes": 9223372036854771712}, 64),
    "v1": (V1, {"memory/user/job/memory.limit_in_bytes": 2 * GIB}, 2),
}


@pytest.mark.parametrize(("membership", "files", "size_gib"), MEMORY_CASES.values(), ids=MEMORY_CASES)
def test_memory_is_the_least_of_the_limits(machine, membership, files, size_gib):
    assert machine(membership, files).offer.mem_bytes == size_gib * GIB


CACHE_CASES = {
    "of the machine": ("", {}, 12.5),
    "v2": (V2, {"user/memory.max": 8 * GIB, "user/memory.stat": f"anon {GIB}\nfile {7 * GIB}\nshmem {GIB}"}, 25),
    "v1": (
        V1,
        {
            "memory/memory.limit_in_bytes": 8 * GIB,
            "memory/memory.stat": f"rss 0\nshmem 0\ntotal_cache {5 * GIB}\ntotal_rss {3 * GIB}\ntotal_shmem {GIB}",
        },
        50,
    ),
}


@pytest.mark.parametrize(("membership", "files", "percent"), CACHE_CASES.values(), ids=CACHE_CASES)
def test_file_cache_is_not_memory_in_use(machine, membership, files, percent):
    assert machine(membership, files).measure().memory_percent == percent


V2_FULL = {"user/memory.max": 8 * GIB, "user/memory.stat": f"anon {8 * GIB}"}
V1_FULL = {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.stat": f"total_rss {8 * GIB}\ntotal_swap {GIB}"}
LEFT_CASES = {
    "of the machine": ("", {}, 60),
    "v2 that may swap": (V2, V2_FULL | {"user/memory.swap.max": "max"}, 4),
    "v2 that may swap a little": (V2, V2_FULL | {"user/memory.swap.max": 3 * GIB, "user/memory.swap.current": GIB}, 2),
    "v2 that may not swap": (V2, V2_FULL | {"user/job/memory.swap.max": "0"}, 0),
    "v1 that may swap a little": (V1, V1_FULL | {"memory/memory.memsw.limit_in_bytes": 10 * GIB}, 1),
}


@pytest.mark.parametrize(("membership", "files", "left_gib"), LEFT_CASES.values(), ids=LEFT_CASES)
def test_the_memory_that_is_left_includes_the_swap_space_that_may_be_used(machine, membership, files, left_gib):
    assert machine(membership, files).memory_left().free_bytes == left_gib * GIB


def test_the_memory_that_is_left_follows_a_limit_that_is_raised(machine, tmp_path):
    hardware = machine(V2, V2_FULL | {"user/memory.swap.max": "0"})
    (tmp_path / "sys/fs/cgroup/user/memory.max").write_text(str(10 * GIB))
    assert hardware.memory_left() == (2 * GIB, 10 * GIB, True)


def test_the_memory_that_is_left_includes_the_cache_of_zfs(machine, tmp_path):
    hardware = machine("", {})
    (folder := tmp_path / "proc/spl/kstat/zfs").mkdir(parents=True)
    (folder / "arcstats").write_text(f"name  type data\nc_min  4  {GIB}\nsize  4  {3 * GIB}\ndata_size  4  1\n")
    assert hardware.memory_left().free_bytes == 62 * GIB
    assert hardware.measure().memory_percent == 9.4


def test_only_workers_that_find_the_same_cpus_and_were_given_no_size_share_their_capacity(machine):
    assert machine("", {}).offer.capacity == machine("", {}, labels={"a": "b"}).offer.capacity
    others = [{}, {"cores": 4}, {"host": "elsewhere"}, {"cpus": 8000}]
    assert len({machine("", {}, **options).offer.capacity for options in others}) == len(others)


def test_a_port_in_use_is_not_reported_as_free(machine, monkeypatch):
    hardware = machine(V2, {})
    taken, *free = hardware.measure().free_ports
    monkeypatch.setattr(random, "sample", lambda ports, count: [taken, *free])
    with socket.create_server(("127.0.0.1", taken)):
        assert hardware.measure().free_ports == tuple(free)
