"""A real Jupyter kernel."""

import tempfile
from contextlib import contextmanager

from jupyter_client import KernelManager

from tests.rig import PATIENCE_SECONDS


@contextmanager
def notebook(rig, seconds=PATIENCE_SECONDS):
    """Gives a function that runs a cell, and returns what it printed."""

    def run(cell):
        messages = []
        reply = kernel.execute_interactive(cell, timeout=seconds, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(each["content"]["text"] for each in messages if each["content"].get("name") == "stdout")

    with tempfile.TemporaryDirectory(prefix="k", dir="/tmp") as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/k", connection_file=f"{sockets}/k.json")
        manager.start_kernel(env=rig.env | {"IPYTHONDIR": sockets}, cwd=str(rig.dir))
        kernel = manager.client()
        try:
            kernel.start_channels()
            kernel.wait_for_ready(PATIENCE_SECONDS)
            yield run
        finally:
            kernel.stop_channels()
            manager.shutdown_kernel()
