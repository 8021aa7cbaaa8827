"""AMD's GPUs, in a copy of the files that the amdgpu driver keeps."""

import shutil

import pytest

from taskyard.worker.host.gpus import Gpus
from tests.rig import until
from tests.worker.scenes import OWN_MOUNTS, UNTIL_GO, attempts

GIB = 2**30
NODES = "sys/class/kfd/kfd/topology/nodes"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_gpu(root, node, serial, socket=0, xgmi=(), may_open=True):
    folder, device = root / NODES / str(node), root / f"sys/class/drm/renderD{126 + node}/device"
    write(folder / "properties", f"simd_count 416\ndrm_render_minor {126 + node}\nunique_id {serial}\n")
    write(folder / "name", "aldebaran\n")
    write(folder / "mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {64 * GIB}\n")
    for at, (kind, to) in enumerate([(2, socket), *((11, peer) for peer in xgmi)]):
        write(folder / f"io_links/{at}/properties", f"type {kind}\nnode_from {node}\nnode_to {to}\n")
    write(device / "mem_info_vram_used", f"{node * 2**20}\n")
    write(device / "gpu_busy_percent", f"{node}\n")
    if may_open:
        write(root / f"dev/dri/renderD{126 + node}")


@pytest.fixture
def root(tmp_path):
    """Two CPU sockets and five GPUs, one of which this process may not open."""
    root = tmp_path / "root"
    write(root / "dev/kfd")
    for socket in (0, 1):
        write(root / NODES / f"{socket}/properties", "cpu_cores_count 8\nsimd_count 0\ndrm_render_minor 0\n")
    add_gpu(root, 2, 0xA2)
    add_gpu(root, 3, 0xA3, may_open=False)
    add_gpu(root, 4, 0xA4, xgmi=[10])
    add_gpu(root, 5, 0, socket=1)
    add_gpu(root, 10, 0xAA, socket=1, xgmi=[4])
    write(root / "sys/class/drm/renderD128/device/product_name", "AMD Instinct MI210\n")
    return root


def found(root, chosen=None, **environment):
    gpus = Gpus(chosen, environment, "capacity", root)
    gpus.search(30)
    return gpus


def test_the_gpus_that_may_be_opened_are_found_and_measured_in_rocms_order(root):
    gpus = found(root)
    first, second, third, fourth = gpus.found.gpus
    assert (first.id, first.uuid, first.mem_bytes) == ("0", "GPU-00000000000000a2", 64 * GIB)
    assert (first.model, second.model) == ("AMD Instinct MI210", "AMD aldebaran") and third.uuid.endswith("/renderD131")
    assert dict(second.links) == {first.uuid: 2, third.uuid: 1, fourth.uuid: 10}
    assert until(lambda: gpus.readings().get("3")) == (10 * 2**20, None, 10)
    shutil.rmtree(root / "sys/class/drm/renderD136")
    until(lambda: gpus.any_is_lost(("3",)))


@pytest.mark.parametrize(
    ("environment", "ids"),
    [
        ({"ROCR_VISIBLE_DEVICES": "3,1"}, ["3", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "3,1", "HIP_VISIBLE_DEVICES": "1"}, ["1"]),
        ({"ROCR_VISIBLE_DEVICES": "2", "HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2"}, ["2"]),
        ({"HIP_VISIBLE_DEVICES": "2"}, ["2"]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000000a4"}, ["GPU-00000000000000a4"]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_a_worker_offers_only_what_its_environment_leaves_visible(root, environment, ids):
    gpus = found(root, **environment)
    assert [gpu.id for gpu in gpus.found.gpus] == ids
    assert gpus.variables(tuple(ids[:1])) == {b"ROCR_VISIBLE_DEVICES": "".join(ids[:1]).encode()}


def test_the_gpu_in_a_cpu_is_ignored_beside_nvidias(root):
    write(root / "dev/nvidiactl")
    assert b"ROCR_VISIBLE_DEVICES" not in found(root).variables(())


def test_tasks_are_given_amd_gpus_and_their_use_is_measured(server, root):
    write(root / "dev/null")
    mounts = f"mount --bind /dev/null {root}/dev/null && mount --rbind {root}/dev /dev"
    prefix = [*OWN_MOUNTS, "sh", "-c", f'{mounts} && mount --bind {root}/sys/class /sys/class && exec "$@"', "sh"]
    server.add_worker("w", "--cpus", 4, prefix=prefix)
    show = 'echo "[$ROCR_VISIBLE_DEVICES] ${CUDA_VISIBLE_DEVICES-unset} ${HIP_VISIBLE_DEVICES-unset}"'
    job = server.submit(shell=f"{show}; {UNTIL_GO}", gpus=2)
    assert until(job.logs) == b"[1,3] unset unset\n"
    until(lambda: (usage := attempts(job)[0].usage) and usage.gpu_percent == 7)
    assert server.cli("run", "--shell", show, env={"HIP_VISIBLE_DEVICES": "0"}).stdout == "[] unset unset\n"


def test_an_index_is_not_taken_for_the_start_of_a_host_name(root, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "0f3a9c1d77be")  # as in a container
    assert [gpu.id for gpu in found(root).found.gpus] == ["0", "1", "2", "3"]
