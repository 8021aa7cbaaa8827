from tests.worker.conftest import server, shared
from tests.worker.host.conftest import driver, library_folder

__all__ = ["driver", "library_folder", "server", "shared"]
