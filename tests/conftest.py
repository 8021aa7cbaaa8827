import os
import shutil
import signal
import sys
from types import FunctionType

import pytest
from hypothesis import settings

from tests.access.site import Site
from tests.postgresql import PostgreSQL
from tests.rig import Rig, needs
from tests.terminal import Terminal

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `nohup` and a script's `&` ignore these, and every process that a test starts would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *arguments: None)


_collected = {}  # the modules of all the tests, by name


def pytest_collection_finish():
    """Hide the tests' modules. An executor sends its program's modules' variables, and would send the whole suite's."""
    for name in [name for name in sys.modules if name.startswith("tests.") and ".test_" in name]:
        _collected[name] = sys.modules.pop(name)


@pytest.fixture(autouse=True, scope="module")
def _own_module_is_imported(request):
    """Bring back the module whose tests run, and those that it takes functions from."""
    sources = (value.__module__ for value in vars(request.module).values() if isinstance(value, type | FunctionType))
    with pytest.MonkeyPatch.context() as patch:
        for name in {request.module.__name__, *sources} & _collected.keys():
            patch.setitem(sys.modules, name, _collected[name])
        yield


@pytest.fixture(autouse=True)
def _away_from_the_developers_own_server(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TASKYARD_") and not name.startswith("TASKYARD_TEST")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TASKYARD_STANDALONE", "1")  # this machine's other accounts neither see nor stop a test
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def rig(tmp_path):
    """With nothing running yet. A traceback in the log of its server or a worker fails the test."""
    made = Rig(tmp_path)
    yield made
    logs = made.logs()
    made.close()
    print(logs)
    assert "Traceback" not in logs


@pytest.fixture
def yard(rig):
    """A rig with a server and one worker, `w`, of 2 CPUs, whatever this machine has."""
    rig.start(worker=False, max_memory_percent=100)
    rig.add_worker("w", "--cpus", 2, "--gpus", "none")
    return rig


@pytest.fixture
def site(rig):
    """A server that listens on loopback, with no worker."""
    made = Site(rig).start()
    yield made
    made.close()


@pytest.fixture
def terminal(rig):
    needs(shutil.which("bash"), "bash")
    made = Terminal(rig)
    yield made
    made.close()


@pytest.fixture(scope="session")
def postgresql():
    made = PostgreSQL()
    yield made
    made.close()


@pytest.fixture(scope="module")
def _shared_yard(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("shared"))
    try:
        rig.start(worker=False, max_memory_percent=100)
        rig.add_worker("w", "--cpus", 2, "--gpus", "none")
        yield rig
    finally:
        rig.close()
