"""Move large values to and from the server in pieces. Clients and workers both do, each from a thread."""

import http.client
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO

from taskyard.home import connect
from taskyard.model.errors import NotFound, Unavailable, error_for
from taskyard.model.protocol import API
from taskyard.model.text import decode_json

_PIECE_BYTES = 1024 * 1024


@contextmanager
def _request(
    socket_path: str, method: str, name: str, body: bytes | BinaryIO | None = None
) -> Iterator[http.client.HTTPResponse]:
    """Raises Unavailable when trying again may help."""
    try:
        with closing(http.client.HTTPConnection("taskyard", blocksize=_PIECE_BYTES)) as connection:
            connection.sock = connect(socket_path)
            connection.request(method, f"{API}/blobs/{name}", body)
            with connection.getresponse() as answer:
                if answer.status != 200:
                    text = answer.read()
                    raise error_for(answer.status, decode_json(text, dict[str, str])["error"] if text else name)
                yield answer
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(f"cannot move a value to or from the server: {error}.") from None


def upload(socket_path: str, name: str, content: bytes | BinaryIO) -> None:
    """Unless the server has it."""
    try:
        with _request(socket_path, "HEAD", name):
            return
    except NotFound:
        pass
    with _request(socket_path, "PUT", name, content) as answer:
        answer.read()


def download(socket_path: str, name: str, into: BinaryIO) -> None:
    with _request(socket_path, "GET", name) as answer:
        shutil.copyfileobj(answer, into, _PIECE_BYTES)
        if answer.length:
            raise ConnectionError("it was cut short")
