"""A failure here means that uvicorn has changed an undocumented part on which `taskyard/internals` relies."""

import asyncio
import socket

import uvicorn

from taskyard.internals import uvicorn as parts

REQUEST = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\n\r\nx"
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def test_uvicorn_calls_each_hook_and_lists_its_connections():
    steps = []

    class Recording(parts.HookedProtocol):
        def request_state(self, transport):
            return {"mark": "state"}

        def after_head(self):
            steps.append("head")

        def after_request(self):
            steps.append("request")

        def after_response(self):
            steps.append("response")

        def before_upgrade(self):
            steps.append("upgrade")

    async def app(scope, receive, send):
        await receive()
        steps.append(scope["state"]["mark"])
        if scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            await receive()
        else:
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    async def status_of(link, request):
        reader, writer = link
        writer.write(request)
        return (await reader.readuntil(b"\r\n\r\n")).split()[1]

    async def scenario(listener):
        config = uvicorn.Config(app, http=Recording, ws="websockets-sansio", lifespan="off", log_config=None)
        http = await parts.start(config, listener)
        plain = await asyncio.open_connection(*listener.getsockname())
        assert await status_of(plain, REQUEST) == b"204"
        assert steps == ["head", "request", "state", "response"]

        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: Recording.for_server(http), theirs)
        upgraded = await asyncio.open_connection(sock=ours)
        assert await status_of(upgraded, UPGRADE) == b"101"
        assert steps[-2:] == ["upgrade", "state"]

        parts.abort_connections(http, only_websockets=True)
        assert await upgraded[0].read() == b""
        assert await status_of(plain, REQUEST) == b"204"
        parts.abort_connections(http)
        assert await plain[0].read() == b""
        for _, writer in (plain, upgraded):
            writer.close()
        await http.shutdown()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(asyncio.wait_for(scenario(listener), 60))
