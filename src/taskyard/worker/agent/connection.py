"""What is particular to a worker's connection: its key, its tasks' address for the server, and watching the leader."""

import asyncio
import os
from collections.abc import Callable
from functools import lru_cache

from msgspec.structs import replace

from taskyard.model.messages.endpoint import Endpoint, parse_endpoint
from taskyard.system import home
from taskyard.transport import tls
from taskyard.transport.channel import Channel
from taskyard.worker.options import WorkerOptions


def keyed_endpoint(options: WorkerOptions) -> Endpoint:
    """Return the server's endpoint, with the random key that identifies this worker if it has a join string.

    The key outlives the agent, and is on disk before the server hears it.
    """
    if not options.joined:
        return options.endpoint()
    if not os.path.exists(path := options.file("key")):
        home.replace_file(path, os.urandom(24).hex().encode())
    with open(path) as file:
        return replace(options.endpoint(), key=file.read())


@lru_cache(maxsize=256)
def server_for_tasks(own: Endpoint, credential: str) -> bytes:
    """Return the TASKYARD_SERVER for tasks with this credential.

    It uses the worker's own addresses for the server, which are known to work from here.
    """
    given = parse_endpoint(credential) if ":" in credential else replace(own, token=credential)
    return os.fsencode((replace(own, token=given.token) if own.addresses else given).text())


async def watch(link: Channel, address: str, endpoint: Callable[[], Endpoint]) -> None:
    """Ping the server, and break the link if it is frozen while another server answers."""
    while address:
        await asyncio.sleep(tls.QUIET_SECONDS)
        if len(endpoint().addresses) == 1:
            continue
        answered = asyncio.ensure_future(link.ping())
        try:
            while not (await asyncio.wait([answered], timeout=tls.QUIET_SECONDS / 2))[0]:
                if await asyncio.to_thread(tls.is_replaced, endpoint(), address) and not answered.done():
                    link.transport.abort()
                    return
        finally:
            answered.cancel()
