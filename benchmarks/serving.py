"""A trivial handler behind HTTP, against Ray Serve. Each contestant has two replicas, and gets the same client."""

import asyncio
import re
import ssl
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.parse import urlsplit

from benchmarks.measuring import Plan, Result, expect, medians, ms
from benchmarks.peers import engines
from benchmarks.peers.turns import contestant
from benchmarks.peers.ways import Ways

CONNECTIONS = 32
_RAY_PORT = 8000


@contextmanager
def _visitor(url: str, token: str = "") -> Iterator[Ways]:
    """Square numbers by POST on connections that are kept alive: one for `call`, and `CONNECTIONS` for `map`."""
    import uvloop

    parts, context = urlsplit(url), None
    if parts.scheme == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    head = f"POST {parts.path or '/'} HTTP/1.1\r\nHost: {parts.netloc}\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {token}\r\n" if token else ""
    links: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    used_at = 0.0

    async def ask(link: int, number: int) -> int:
        reader, writer = links[link]
        writer.write(f"{head}Content-Length: {len(str(number))}\r\n\r\n{number}".encode())
        answer = await reader.readuntil(b"\r\n\r\n")
        expect(answer[9:12], b"200", "the status")
        if length := re.search(rb"(?i)content-length: *(\d+)", answer):
            return int(await reader.readexactly(int(length[1])))
        return int((await reader.readuntil(b"\r\n0\r\n\r\n")).split()[1])  # it is in one chunk

    async def connect(count: int) -> None:
        """Drop the connections after a pause, since a server may be about to close them."""
        nonlocal used_at
        while links and time.monotonic() > used_at + 1:
            links.pop()[1].close()
        used_at = time.monotonic()
        while len(links) < count:
            links.append(await asyncio.open_connection(parts.hostname, parts.port, ssl=context))

    async def one(number: int) -> int:
        await connect(1)
        return await ask(0, number)

    async def many(count: int) -> list[int]:
        await connect(CONNECTIONS)
        squares, numbers = [0] * count, iter(range(count))

        async def keep_asking(link: int) -> None:
            for number in numbers:
                squares[number] = await ask(link, number)

        await asyncio.gather(*map(keep_asking, range(CONNECTIONS)))
        return squares

    loop = uvloop.new_event_loop()
    yield Ways(map=lambda count: loop.run_until_complete(many(count)), call=lambda n: loop.run_until_complete(one(n)))


@contextmanager
def _taskyard(way: str, slots: int, folder: str) -> Iterator[Ways]:
    import taskyard
    from benchmarks.servers import TASKYARD, Server
    from taskyard.model.messages.endpoint import parse_endpoint

    server = Server(folder)
    with ExitStack() as stack:
        stack.callback(server.cli, "server", "stop", "--kill")
        server.cli("server", "start", "--listen", "127.0.0.1:0")
        nothing = taskyard.context(dict)()
        view = server.client.serve(lambda _, n: n * n, nothing, name="square", replicas=slots, users=["visitor"])
        if way == "address":
            url, token = view.url or "", parse_endpoint(server.client.create_token("visitor").join).token
        else:
            command = [TASKYARD, "forward", "square"]
            forward = stack.enter_context(subprocess.Popen(command, env=server.env, stdout=subprocess.PIPE, text=True))
            stack.callback(forward.terminate)
            url, token = forward.stdout.readline().strip() if forward.stdout else "", ""
        yield stack.enter_context(_visitor(url, token))


@contextmanager
def _ray_serve(slots: int, folder: str) -> Iterator[Ways]:
    """Its access log is off, and its limit on requests is raised, both of which make it faster."""
    with engines.ray(slots, folder):  # which confines it, before it is imported
        from ray import serve

        @serve.deployment(num_replicas=slots, max_ongoing_requests=100, logging_config={"enable_access_log": False})
        async def square(request):  # type: ignore[no-untyped-def]
            return (await request.json()) ** 2

        quiet = {"enable_access_log": False}
        serve.start(http_options={"host": "127.0.0.1", "port": _RAY_PORT}, logging_config=quiet)
        serve.run(square.bind())
        with _visitor(f"http://127.0.0.1:{_RAY_PORT}/") as ways:
            yield ways


SET_UPS = {
    "Taskyard's address": partial(_taskyard, "address"),
    "taskyard forward": partial(_taskyard, "forward"),
    "Ray Serve": _ray_serve,
}


def serve(plan: Plan) -> Iterator[Result]:
    """JSON requests to a trivial handler, against Ray Serve."""
    count, calls = plan.size(1500), plan.size(150)
    with ExitStack() as stack:
        asks = [stack.enter_context(contestant(name, 2, plan)) for name in SET_UPS]
        *our_seconds, ray_seconds = medians(plan.repeats, *(partial(ask, "map", count) for ask in asks))
        *our_latencies, ray_latency = medians(plan.repeats, *(partial(ask, "call", calls) for ask in asks))
    for way, seconds, latency in zip(("at its address", "by `forward`"), our_seconds, our_latencies, strict=True):
        work, behind = f"a service {way}", f"{count / seconds:,.0f} and {count / ray_seconds:,.0f} a second"
        yield Result(f"{work}: requests over Ray Serve", ray_seconds / seconds, "at least", 2, "x", behind)
        behind = f"{ms(latency)} and {ms(ray_latency)}"
        yield Result(f"{work}: median latency over Ray Serve", latency / ray_latency, "at most", 0.5, "x", behind)
