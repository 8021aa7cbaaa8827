"""Stopping the HTTP server, as a standby does when it takes over."""

import asyncio
import socket

import pytest
import uvloop
from starlette.responses import Response

from taskyard.server.http import http_server
from tests.internals.test_uvicorn import UPGRADE


@pytest.mark.parametrize("turns", range(8))
def test_a_stop_in_the_middle_of_a_workers_handshake_logs_no_error(turns, tmp_path, caplog):
    async def scenario(listener, worker):
        http = await http_server.start(Response(status_code=503), listener)
        worker.connect(listener.getsockname())
        while not http.server_state.connections:
            await asyncio.sleep(0)
        worker.sendall(UPGRADE)
        for _ in range(turns):
            await asyncio.sleep(0)
        await http_server.stop(http, at_once=True)

    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as worker:
        listener.bind(f"\0{tmp_path.name}{id(listener)}")
        listener.listen()
        uvloop.run(scenario(listener, worker))
    assert caplog.messages == []
