"""Set the answers of the driver library in fake_nvml.c."""

GIB = 2**30
SHOW_GPUS = 'echo "$CUDA_VISIBLE_DEVICES ${CUDA_DEVICE_ORDER-unset}"'


def uuid(index, kind="GPU"):
    return f"{kind}-{index:08x}-aaaa-bbbb-cccc-0123456789ab"


class Driver:
    def __init__(self, rig, library_folder):
        self._folder = rig.dir / "nvml"
        self._folder.mkdir()
        rig.env |= {"LD_LIBRARY_PATH": str(library_folder), "FAKE_NVML": str(self._folder)}

    def set(self, name, value):
        (self._folder / "new").write_text(str(value))
        (self._folder / "new").replace(self._folder / name)

    def install(self, *sizes_gib):
        self.set("count", len(sizes_gib))
        for index, size_gib in enumerate(sizes_gib):
            self.describe(index, uuid(index), size_gib)

    def describe(self, device, name, size_gib):
        self.set(f"{device}.uuid", name)
        self.set(f"{device}.name", f"Model {size_gib}")
        self.set(f"{device}.memory", f"{size_gib * GIB} 0 0")


def offered(rig, name=None):
    return [(gpu.id, gpu.uuid) for gpu in rig.worker(name).gpus]
