"""Upload large values (blobs) to the server and download them, in pieces.

Clients and workers call this from threads.
"""

import errno
import http.client
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import BinaryIO

from taskyard.model.blob_names import Checksum
from taskyard.model.endpoint import Endpoint
from taskyard.model.errors import NotFound, StandingBy, Unavailable, error_for
from taskyard.model.protocol import API
from taskyard.model.text import decode_json
from taskyard.transport.dialling import dial, pass_over

_PIECE_BYTES = 1024 * 1024
_NO_CAUSE = "the server refused a large value. `taskyard server status` may say why."


@contextmanager
def _request(
    server: Endpoint, method: str, name: str, body: bytes | BinaryIO | None = None
) -> Iterator[http.client.HTTPResponse]:
    """Make an HTTP request about a blob, and yield the successful response. Raises Unavailable if a retry may help."""
    try:
        with closing(http.client.HTTPConnection("taskyard", blocksize=_PIECE_BYTES)) as connection:
            connection.sock = dial(server)
            connection.request(method, f"{API}/blobs/{name}", body, server.headers())
            with connection.getresponse() as answer:
                if answer.status != 200:
                    text = answer.read()
                    if answer.status == StandingBy.http_status:
                        pass_over(server)
                    raise error_for(answer.status, decode_json(text, dict[str, str])["error"] if text else _NO_CAUSE)
                yield answer
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # the disk here, not the link
            raise
        raise Unavailable(f"cannot move a value to or from the server: {error}.") from None


def upload(server: Endpoint, name: str, content: bytes | BinaryIO) -> None:
    """Send a blob to the server.

    Bytes are sent only if the server lacks them. A file is always sent, since it holds a result, which is always new.
    """
    if isinstance(content, bytes):
        with suppress(NotFound), _request(server, "HEAD", name):
            return
    with _request(server, "PUT", name, content) as answer:
        answer.read()


def download(server: Endpoint, name: str, into: BinaryIO) -> None:
    """Write the value into a file, and check it against its name. Raises NotFound if it is gone or damaged."""
    checksum = Checksum(name)
    with _request(server, "GET", name) as answer:
        while piece := answer.read(_PIECE_BYTES):
            checksum.update(piece)
            into.write(piece)
        if answer.length:
            raise ConnectionError("it was cut short")
    if not checksum.matches():
        raise NotFound(
            f"the value in the server's file blobs/{name} is damaged: it does not match its checksum.\n"
            "Run the call again, and check the disks of the server and the worker."
        )
