import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rig import needs
from tests.worker.fake_driver import Driver


@pytest.fixture
def server(rig):
    """A rig with a server and no worker."""
    return rig.start(worker=False, max_memory_percent=100)


@pytest.fixture
def shared(_shared_yard, tmp_path):
    """Like `yard`, for tests that leave the worker and the settings alone. Its keepers go from test to test."""
    rig = _shared_yard
    rig.dir = tmp_path
    rig.env["PWD"] = str(tmp_path)
    yield rig
    for job in rig.client.jobs(state="running"):
        rig.client.cancel(job.id)
    assert "Traceback" not in rig.logs()


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    needs(shutil.which("cc"), "a C compiler")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(server, library_folder):
    return Driver(server, library_folder)
