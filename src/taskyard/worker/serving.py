"""A replica of `Client.serve`: it loads a context, and answers JSON requests with a function.

It runs under the submitter's interpreter. The function runs on the main thread, where the context was loaded, since
libraries keep settings for each thread. HTTP is served on another.
"""

import asyncio
import inspect
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import msgspec
import uvicorn
from starlette.types import Receive, Scope, Send

from taskyard import pickling
from taskyard.inheritance.served import Served
from taskyard.inheritance.setup import Heir
from taskyard.internals.uvicorn import HookedProtocol, bare_config
from taskyard.model.command.recipe import SCRIPT_VARIABLE
from taskyard.model.limits import MAX_BODY_BYTES
from taskyard.model.units import format_size
from taskyard.pickling import script
from taskyard.system.sockets import account_of_peer, allow_many_connections

Answer = tuple[int, bytes]  # a status, and a body of JSON


class _Request(NamedTuple):
    """A request that waits for the main thread."""

    value: Any  # its body, decoded
    answer: asyncio.Future[Answer]  # belongs to the event loop of the other thread


def _as_list(value: Any) -> Any:
    """Convert an array or a scalar of a library such as numpy or torch into values that JSON can hold."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"the function returned a {type(value).__name__}, which JSON cannot hold")
    return value.tolist()


_encode = msgspec.json.Encoder(enc_hook=_as_list).encode


def _refusal(status: int, message: str) -> Answer:
    return status, _encode({"error": message.encode(errors="backslashreplace").decode()})


class _OwnAccountOnly(HookedProtocol):
    """An HTTP protocol that notes whether a connection is from this account, as those of its worker's tunnels are."""

    def request_state(self, transport: asyncio.Transport) -> dict[str, Any]:
        theirs, ours = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        return {"is_own": bool(theirs and ours) and account_of_peer(theirs, ours) in (0, os.geteuid())}


class _Application:
    """The ASGI application, which queues each request for the main thread."""

    def __init__(self, requests: SimpleQueue[_Request]) -> None:
        self._requests = requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, body = await self._answer(scope, receive)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += [(b"allow", b"POST")] * (status == 405)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Scope, receive: Receive) -> Answer:
        if not scope["state"]["is_own"]:
            return _refusal(403, "this port is for its own account. Use the service's address, or `taskyard forward`.")
        if scope["method"] != "POST":
            return _refusal(405, "this service takes JSON as the body of a POST.")
        body, has_more = bytearray(), True
        while has_more:
            if (message := await receive())["type"] != "http.request":
                return _refusal(400, "the request was cut off.")
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                return _refusal(413, f"the request is past the limit of {format_size(MAX_BODY_BYTES)}.")
        try:
            value = msgspec.json.decode(body)
        except (ValueError, RecursionError) as error:
            return _refusal(400, f"the request's body is not JSON: {error}")
        self._requests.put(request := _Request(value, asyncio.get_running_loop().create_future()))
        return await request.answer


class _Model:
    """The function with its loaded context."""

    def __init__(self, served: Served) -> None:
        heir = Heir()
        script.is_loading_call = True
        heir.prepare(pickle.loads(served.setup))
        self._function: Callable[[Any, Any], Any] = pickle.loads(served.function)
        load, arguments, keywords = pickle.loads(served.context)
        script.is_loading_call = False
        heir.complete()
        self._context = load(*arguments, **keywords)
        self._takes_batches = served.batch is not None
        self._coroutines = asyncio.Runner()

    def answer(self, values: list[Any]) -> list[Answer]:
        """Answer these requests. If a batch fails, try each alone, so that one bad request spoils no other."""
        try:
            results = self._function(self._context, values if self._takes_batches else values[0])
            if inspect.iscoroutine(results):
                results = self._coroutines.run(results)
            if not self._takes_batches:
                return [(200, _encode(results))]
            # Iterating over one of these would yield keys, characters or column names, or lose the order.
            if isinstance(results, Mapping | Set | str | bytes) or hasattr(results, "columns"):
                kind = type(results).__name__
                raise TypeError(f"the function returned a {kind} for a batch. Return a list of one answer per request.")
            if len(results) != len(values):
                raise ValueError(f"the function returned {len(results)} answers for a batch of {len(values)}")
            return [(200, _encode(result)) for result in results]
        except Exception as error:
            if len(values) == 1:
                traceback.print_exc()
                return [_refusal(500, pickling.describe(error))]
        return [self.answer([value])[0] for value in values]


def _next_batch(requests: SimpleQueue[_Request], served: Served) -> list[_Request]:
    """Wait for a request, and then a little for more if the function takes batches."""
    batch = [requests.get()]
    deadline = time.monotonic() + served.batch_wait_seconds
    with suppress(Empty):
        while len(batch) < (served.batch or 1):
            batch.append(requests.get(timeout=max(deadline - time.monotonic(), 0)))
    return batch


def _deliver(batch: list[_Request], answers: list[Answer]) -> None:
    for request, answer in zip(batch, answers, strict=True):
        if not request.answer.done():
            request.answer.set_result(answer)


def _serve_http(requests: SimpleQueue[_Request], listener: socket.socket) -> None:
    """Serve HTTP on this thread. If that ends, so does the process, which is then started again."""
    config = bare_config(
        _Application(requests),
        http=_OwnAccountOnly,
        interface="asgi3",
        ws="none",
        date_header=False,
        timeout_keep_alive=3600,
    )
    try:
        uvicorn.Server(config).run([listener])
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main(folder: str) -> None:
    """Run as a replica. It is started as a runner is, but has no use for a runner's folder."""
    sys.argv[1:] = []
    with open(os.environ.pop(SCRIPT_VARIABLE), "rb") as file:
        served: Served = pickle.load(file)
    model = _Model(served)
    allow_many_connections()
    requests: SimpleQueue[_Request] = SimpleQueue()
    listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])), backlog=2048)
    threading.Thread(target=_serve_http, args=(requests, listener), daemon=True).start()
    while True:
        batch = _next_batch(requests, served)
        answers = model.answer([request.value for request in batch])
        batch[0].answer.get_loop().call_soon_threadsafe(_deliver, batch, answers)
