"""Real workers and the real pynvml, over a driver library that is made up."""

from collections import Counter

import pytest

from tests.rig import until
from tests.worker.host.fake_driver import GIB, SHOW_GPUS, offered, uuid
from tests.worker.scenes import UNTIL_GO, output_of, reasons

HOLD_GPU = f'echo "$CUDA_VISIBLE_DEVICES" >> seen; {UNTIL_GO}'


def running_on(rig, count):
    until(lambda: len(rig.lines("seen")) >= count, f"{count} tasks to start")
    return Counter(rig.lines("seen"))


def test_tasks_get_indexes_in_the_order_of_the_bus_and_only_their_own(server, driver):
    driver.install(16, 24)
    server.add_worker("w")
    assert [(gpu.id, gpu.uuid, gpu.model, gpu.mem) for gpu in server.worker().gpus] == [
        ("0", uuid(0), "Model 16", 16 * GIB),
        ("1", uuid(1), "Model 24", 24 * GIB),
    ]
    assert server.worker().problem is None
    assert output_of(server, shell=SHOW_GPUS, gpus=2) == b"0,1 PCI_BUS_ID\n"
    assert output_of(server, shell=SHOW_GPUS, gpus=1, gpu_mem="20G") == b"1 PCI_BUS_ID\n"
    assert output_of(server, shell=SHOW_GPUS, clean_env=True) == b" unset\n"


@pytest.mark.parametrize(
    ("inherited", "devices"),
    [
        ("4,5,6", {"4": 4, "5": 5, "6": 6}),
        (f"{uuid(2)},{uuid(7)[:12]}", {uuid(2): 2, uuid(7)[:12]: 7}),
        ("1,-1,2", {"1": 1}),
        ("", {}),
    ],
    ids=["indexes", "uuids", "up to an invalid one", "empty"],
)
def test_a_worker_hands_out_exactly_the_strings_that_it_inherits(server, driver, inherited, devices):
    driver.install(*[16] * 8)
    server.add_worker("w", "--cpus", 8, env={"CUDA_VISIBLE_DEVICES": inherited})
    assert offered(server) == [(name, uuid(index)) for name, index in devices.items()]
    job = server.submit(shell=HOLD_GPU, gpus=1, array=range(len(devices) + 1))
    assert running_on(server, len(devices)) == Counter(list(devices))
    until(lambda: reasons(job) == ["busy" if devices else "too-big"])


def test_inherited_strings_are_handed_out_where_nvml_knows_none_of_them(server):
    server.add_worker("w", env={"CUDA_VISIBLE_DEVICES": "24,25"})
    assert output_of(server, shell=SHOW_GPUS, gpus=2, clean_env=True) == b"24,25 unset\n"


@pytest.mark.parametrize("name", ["2", "GPU-0000"], ids=["a count", "a prefix of two"])
def test_a_worker_refuses_a_gpu_that_names_no_one_device(server, driver, name):
    driver.install(16, 16)
    said = server.cli("worker", "--gpus", name, status=2).stderr
    assert said.count("\n") == 1 and name in said and "0, 1" in said


def test_each_mig_slice_is_one_gpu(server, driver):
    driver.install(40, 40)
    driver.set("0.mig", 0)
    driver.set("1.mig", 1)
    driver.set("1.memory", "!4")  # only root may ask this of a device in MIG mode
    driver.describe(200, uuid(0, "MIG"), 10)
    driver.describe(203, uuid(3, "MIG"), 20)
    server.add_worker("w")
    assert offered(server) == [("0", uuid(0)), (uuid(0, "MIG"),) * 2, (uuid(3, "MIG"),) * 2]
    assert server.worker().problem is None
    assert output_of(server, shell=SHOW_GPUS, gpus=1, gpu_mem="15G").split()[0].decode() == uuid(3, "MIG")


@pytest.mark.parametrize(
    ("answers", "said", "left"),
    [
        ({"count": "!18"}, "version mismatch", []),
        ({"count": "!27"}, "NVML: An error that only the driver can name", []),
        ({"0.uuid": "!15"}, "GPU 0: GPU is lost", ["1"]),
        ({"0.mig": "!15"}, "GPU 0: GPU is lost", ["1"]),
        ({"1.mig": 1}, "GPU 1 is in MIG mode", ["0"]),
        ({"1.mig": 1, "200.uuid": "!4"}, "GPU 1: Insufficient Permissions", ["0"]),
    ],
)
def test_an_error_of_nvml_is_shown_and_the_rest_of_the_worker_is_used(server, driver, answers, said, left):
    driver.install(16, 16)
    for name, value in answers.items():
        driver.set(name, value)
    server.add_worker("w")
    assert said in " ".join(server.cli("workers").stdout.split())
    assert [gpu.id for gpu in server.worker().gpus] == left
    assert server.submit(["true"], gpus=len(left)).wait() == "succeeded"


def test_a_library_that_cannot_be_loaded_means_no_gpus_and_no_problem(server):
    (server.dir / "libnvidia-ml.so.1").touch()  # hides a real one
    server.add_worker("w", env={"LD_LIBRARY_PATH": str(server.dir)})
    assert (server.worker().gpus, server.worker().problem) == ([], None)


def test_a_gpu_that_cannot_tell_its_memory_is_still_offered(server, driver):
    driver.install(16)
    driver.set("0.memory", "!3")
    server.add_worker("w")
    assert output_of(server, shell=SHOW_GPUS, gpus=1) == b"0 PCI_BUS_ID\n"


def test_of_17_tasks_of_0_6_on_16_gpus_one_waits_with_a_reason(server, driver):
    driver.install(*[16] * 16)
    server.add_worker("w", "--cpus", 32)
    job = server.submit(shell=HOLD_GPU, gpus=0.6, array="1-17")
    assert running_on(server, 16) == Counter(map(str, range(16)))
    until(lambda: reasons(job) == ["busy"])
    (server.dir / "go").touch()
    assert job.wait() == "succeeded"


@pytest.mark.parametrize(("ask", "fit"), [({"gpus": 0.1}, 10), ({"gpu_mem": "4G"}, 4)])
def test_shares_fill_a_gpu_exactly_and_workers_shows_who_holds_it(server, driver, ask, fit):
    driver.install(16)
    server.add_worker("w", "--cpus", 32)
    job = server.submit(shell=HOLD_GPU, array=range(fit + 1), **ask)
    assert running_on(server, fit) == {"0": fit}
    until(lambda: reasons(job) == ["busy"])
    assert [(holder.job, holder.share) for holder in server.worker().gpus[0].holders] == [(job.id, 1)]
    assert f"job {job} (" in server.cli("workers").stdout


def test_a_gpu_that_an_outside_program_uses_is_handed_out_only_once_it_is_free(server, driver):
    driver.install(16)
    driver.set("0.memory", f"{16 * GIB} 0 {5 * GIB}")
    server.add_worker("w")
    job = server.submit(["true"], gpus=1)
    assert reasons(job) == ["gpu-in-use"]
    assert "an outside program" in server.cli("workers").stdout
    driver.set("0.memory", f"{16 * GIB} {2 * GIB} 0")  # what the driver reserves is nobody's use
    assert job.wait(60) == "succeeded"


def test_memory_in_use_is_measured_with_a_driver_that_has_only_the_first_version_of_the_call(server, driver):
    driver.install(16)
    driver.set("v2", "!13")
    driver.set("0.memory", f"{16 * GIB} 0 {5 * GIB}")
    server.add_worker("w")
    assert server.worker().gpus[0].mem_used == 5 * GIB


def test_workers_that_name_one_gpu_differently_never_book_it_twice(server, driver):
    driver.install(16, 16)
    server.add_worker("a", "--cpus", 2, "--gpus", 1)
    server.add_worker("b", "--cpus", 2, env={"CUDA_VISIBLE_DEVICES": uuid(1)})
    first = server.submit(shell=HOLD_GPU, gpus=1, on="a")
    running_on(server, 1)
    second = server.submit(shell=HOLD_GPU, gpus=1, on="b")
    assert "busy" in reasons(second)
    assert [holder.job for holder in server.worker("b").gpus[0].holders] == [first.id]
    (server.dir / "go").touch()
    assert second.wait() == "succeeded"
    assert server.lines("seen") == ["1", uuid(1)]
