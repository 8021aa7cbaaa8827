"""GPUs that are lost, slow, sliced or mislabelled, and workers whose devices NVML does not know."""

import pytest

from tests.rig import until
from tests.worker.host.fake_driver import GIB, SHOW_GPUS, offered, uuid
from tests.worker.scenes import output_of, reasons

SHOW_ALL = 'echo "${CUDA_VISIBLE_DEVICES-unset} ${HIP_VISIBLE_DEVICES-unset} ${ROCR_VISIBLE_DEVICES-unset}"'


def words(rig, *command):
    return " ".join(rig.cli(*command).stdout.split())


@pytest.mark.parametrize("error", [15, 999], ids=["lost", "unknown error"])
def test_a_lost_gpu_is_withdrawn_until_it_answers(server, driver, error):
    driver.install(16, 16)
    server.add_worker("w", "--cpus", 4)
    driver.set("0.memory", f"!{error}")
    until(lambda: server.worker().gpus[0].mem_used is None)
    job = server.submit(shell='test "$CUDA_VISIBLE_DEVICES" = 1', gpus=1, array="1-20")
    assert job.wait() == "succeeded"

    both = server.submit(["true"], gpus=2)
    assert reasons(both) == ["gpu-lost"]
    assert "GPU 0 is withdrawn" in words(server, "why", both.id)
    assert "w 0 Model 16 withdrawn" in words(server, "workers")
    driver.set("0.memory", f"{16 * GIB} 0 0")
    assert both.wait() == "succeeded"
    assert server.worker().problem is None


def test_a_gpu_that_is_lost_under_a_stream_of_short_tasks_fails_few_of_them(server, driver):
    driver.install(16, 16)
    server.add_worker("w", "--cpus", 4)
    lose = 'if [ "$CUDA_VISIBLE_DEVICES" = 0 -a {} -ge 20 ]; then printf !999 > nvml/0.memory; exit 1; fi; sleep 0.01'
    job = server.submit(shell=lose, gpus=1, array="1-120")
    job.wait()
    assert job.show().counts["succeeded"] >= 100


def test_a_gpu_that_was_lost_when_the_worker_started_is_offered_once_it_answers(server, driver):
    driver.install(16, 16)
    driver.set("0.uuid", "!15")
    server.add_worker("w", "--gpus", "0,1")
    job = server.submit(shell=SHOW_GPUS, gpus=2)
    assert "GPU 0: GPU is lost" in words(server, "why", job.id)
    driver.set("0.uuid", uuid(0))
    assert job.wait() == "succeeded"
    assert (offered(server), server.worker().problem) == ([("0", uuid(0)), ("1", uuid(1))], None)


def test_a_gpu_whose_name_is_not_utf_8_is_used(server, driver):
    driver.install(16)
    (server.dir / "nvml" / "0.name").write_bytes(b"RTX \xf8\x95")
    server.add_worker("w")
    assert server.worker().gpus[0].model.startswith("RTX ")
    assert output_of(server, shell=SHOW_GPUS, gpus=1) == b"0 PCI_BUS_ID\n"


@pytest.mark.slow
def test_a_call_of_nvml_that_blocks_holds_up_no_other_work(server, driver):
    driver.install(16, 16)
    worker = server.add_worker("w")
    driver.set("0.memory", "...")
    until(lambda: "GPU 0 is withdrawn (it does not answer)" in (server.worker().problem or ""), seconds=20)
    assert output_of(server, shell=SHOW_GPUS, gpus=1) == b"1 PCI_BUS_ID\n"
    worker.terminate()
    assert worker.wait(30) == 0


@pytest.mark.slow
def test_a_worker_starts_while_nvml_blocks_and_adds_its_gpus_later(server, driver):
    driver.install(16)
    driver.set("count", "...")
    server.add_worker("w")
    assert "NVML" in server.worker().problem
    assert output_of(server, shell=SHOW_GPUS, clean_env=True) == b" unset\n"
    driver.set("count", 1)
    assert output_of(server, shell=SHOW_GPUS, gpus=1) == b"0 PCI_BUS_ID\n"


def test_whole_gpus_go_before_mig_slices(server, driver):
    driver.install(40, 40, 40)
    driver.set("0.mig", 1)
    driver.describe(100, uuid(0, "MIG"), 10)
    driver.describe(101, uuid(1, "MIG"), 10)
    server.add_worker("w")
    assert output_of(server, shell=SHOW_GPUS, gpus=2) == b"1,2 PCI_BUS_ID\n"
    assert output_of(server, shell=SHOW_GPUS, gpus=1) == b"1 PCI_BUS_ID\n"


def test_memory_in_use_counts_as_an_outside_program_only_with_a_compute_process(server, driver):
    driver.install(16)
    driver.set("0.memory", f"{16 * GIB} 0 {3 * GIB // 2}")
    driver.set("0.processes", 1)
    server.add_worker("w")
    job = server.submit(["true"], gpus=1)
    assert reasons(job) == ["gpu-in-use"]
    driver.set("0.processes", 0)
    until(lambda: job.state == "succeeded", seconds=20)
    assert not server.worker().gpus[0].outside_use


def test_a_worker_without_nvml_hides_no_device_and_drops_those_of_the_submitter(server):
    (server.dir / "libnvidia-ml.so.1").touch()  # hides a real one
    server.add_worker("w", env={"LD_LIBRARY_PATH": str(server.dir), "ROCR_VISIBLE_DEVICES": "2"})
    submitters = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"], "5")
    assert server.cli("run", "--shell", SHOW_ALL, env=submitters).stdout == "unset unset 2\n"


@pytest.mark.parametrize("order", [{}, {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}], ids=["unset", "fastest first"])
def test_inherited_indexes_are_refused_where_cuda_may_number_the_gpus_differently(server, driver, order):
    driver.install(16, 80)
    with open(server.dir / "said", "w") as said:
        worker = server.spawn("worker", env={"CUDA_VISIBLE_DEVICES": "0"} | order, stderr=said)
    until(lambda: worker.poll() is not None or server.client.workers())
    assert worker.poll() == 2
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in server.lines("said")[0]


def test_the_automatic_worker_runs_without_gpus_if_its_indexes_are_ambiguous(server, driver):
    driver.install(16, 80)
    server.cli("server", "restart", "--worker", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert output_of(server, shell=SHOW_GPUS, clean_env=True) == b" unset\n"
    assert offered(server) == []
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in words(server, "workers")


@pytest.mark.parametrize(
    ("inherited", "seen"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "1 PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, "1 PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": uuid(1)}, f"{uuid(1)} unset"),
    ],
    ids=["bus order", "every GPU", "a UUID"],
)
def test_inherited_ids_that_are_not_ambiguous_name_the_right_gpu(server, driver, inherited, seen):
    driver.install(16, 80)
    server.add_worker("w", env=inherited)
    submitters = {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    assert output_of(server, shell=SHOW_GPUS, gpus=1, gpu_mem="40G", env=submitters).decode() == f"{seen}\n"
