"""The server's memory does not follow the amount of work or output."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.server.standin import finish_tasks

MIB = 2**20


def memory(pid, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_memory_stays_flat_over_200_000_tasks_in_waves(rig):
    rig.start(worker=False)
    sizes = []
    for _ in range(10):
        jobs = [rig.submit(["true"], array="1-7000"), *(rig.submit(["true"], each=range(260)) for _ in range(50))]
        finish_tasks(rig, 20_000)
        assert rig.client.wait(jobs, 60).counts == {"failed": 2850, "succeeded": 17_150}
        sizes.append(memory(rig.server_pid, "VmRSS"))
    print([size // MIB for size in sizes])
    assert sizes[-1] - sizes[2] < 14 * MIB  # 100 bytes for each of the tasks between the two


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_2_gb_of_output_behind_a_stalled_reader_stay_out_of_memory_and_come_back_whole(yard):
    block = b"first line\n" + bytes(range(256)) * 4000
    (yard.dir / "block").write_bytes(block)
    copies = 2 * 10**9 // len(block) + 1
    job = yard.submit(["cat", *["block"] * copies])
    stalled = yard.spawn("logs", "-f", job, stdout=subprocess.PIPE)
    assert job.wait(400) == "succeeded"

    with yard.spawn("logs", job, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as hasty:
        assert hasty.stdout.readline() == b"first line\n"
        hasty.stdout.close()
        assert hasty.stderr.read() == b""

    for _ in range(copies - 4):  # the rest does not fit into the pipe, so the reader is still alive
        assert stalled.stdout.read(len(block)) == block
    peaks = [memory(pid, "VmHWM") for pid in (yard.server_pid, yard.agent_pid(yard.worker().pid), stalled.pid)]
    print([peak // MIB for peak in peaks])
    assert max(peaks) < 250 * MIB
    assert stalled.stdout.read() == block * 4
    assert stalled.wait(60) == 0
    assert yard.client.prune("0s") == 1
