import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rig import needs
from tests.worker.host.fake_driver import Driver


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    needs(shutil.which("cc"), "a C compiler")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(server, library_folder):
    return Driver(server, library_folder)
