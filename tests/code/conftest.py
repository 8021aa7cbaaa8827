import pytest

from taskyard.model.messages.endpoint import parse_endpoint
from tests.access.site import Site
from tests.code.projects import Project
from tests.rig import Rig


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    """A server with the worker `here`, which has the submitter's files, and `far`, which is told that it has not."""
    rig = Rig(tmp_path_factory.mktemp("cluster"))
    try:
        rig.pages = parse_endpoint(Site(rig).start().token("browser", "admin"))
        rig.add_worker("here", "--cpus", 2, "--gpus", "none", "--host", "here")
        rig.add_worker("far", "--cpus", 2, "--gpus", "none", "--host", "far", "--no-shared-files")
        yield rig
        assert "Traceback" not in rig.logs()
    finally:
        rig.close()


@pytest.fixture
def project(_cluster, tmp_path):
    """A git project of the test's own, which is the directory of the shared cluster's commands."""
    yield Project(_cluster, tmp_path / "project")
    _cluster.client.cancel("all")
