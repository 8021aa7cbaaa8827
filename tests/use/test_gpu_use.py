"""The load of GPUs, the flag for idle ones, and the choice of well-connected ones, on a fake driver."""

import pytest

from tests.rig import until
from tests.server.monitoring.test_monitoring import get
from tests.worker.host.fake_driver import GIB
from tests.worker.scenes import UNTIL_GO, attempts

SHOW = 'echo "$CUDA_VISIBLE_DEVICES"'


@pytest.mark.slow
def test_an_idle_gpu_is_flagged_and_taken_back_only_for_a_waiting_task(server, driver):
    driver.install(16, 16)
    driver.set("0.percent", 80)
    driver.set("0.memory", f"{16 * GIB} 0 {GIB // 2}")
    driver.set("1.percent", 0)
    server.client.config({"queues.default.idle_gpu_after": "1s"})
    server.add_worker("w", "--cpus", 4)
    holder = server.submit(shell=UNTIL_GO, gpus=2)
    until(lambda: attempts(holder) and attempts(holder)[0].idle_gpus == ["1"])
    usage = attempts(holder)[0].usage
    assert (usage.gpu_percent, usage.gpu_mem_bytes) == (40, GIB // 2)
    assert [bool(gpu.idle_seconds) for gpu in server.worker().gpus] == [False, True]
    assert server.client.running().tasks[0].idle_gpus == ["1"] and server.client.usage().rows[0].idle_gpus == 1
    assert 'taskyard_idle_gpus{queue="default"} 1.0' in get(server, "/metrics")[1]
    assert "1 idle GPU" in server.cli("ls").stdout and "idle for" in server.cli("workers").stdout
    assert "holds GPU 1 of w, idle for" in server.cli("show", holder).stdout
    assert "idle" not in server.cli("logs", holder).stderr, "one of its GPUs is at work"

    driver.set("0.percent", 0)
    until(lambda: "GPUs have been idle for 1s" in server.cli("logs", holder).stderr)
    assert len(attempts(holder)) == 1
    assert server.submit(["true"], gpus=1).wait() == "succeeded"
    first = attempts(holder)[0]
    assert first.cause == "evicted" and "idle" in first.detail and 0 < first.usage.gpu_percent < 40
    (server.dir / "go").touch()
    assert holder.wait() == "succeeded" and server.client.usage().rows[0].gpu_used < 0.4


def test_a_task_gets_the_best_connected_gpus_that_are_free(server, driver):
    driver.install(*[16] * 6)
    driver.set("topology", 1)
    for gpu, switch in enumerate([0, 1, 2, 1, 2, 2]):
        driver.set(f"{gpu}.switch", switch)
    for gpu in (0, 5):
        driver.set(f"{gpu}.nvlink", 7)
    server.add_worker("w", "--cpus", 4)

    def given(gpus):
        job = server.submit(shell=SHOW, gpus=gpus)
        job.wait()
        return job.logs().decode().strip()

    assert (given(2), given(3)) == ("0,5", "2,4,5")
    server.wait_for(server.submit(shell=UNTIL_GO, gpus=1), "running")
    assert given(2) == "1,3"
