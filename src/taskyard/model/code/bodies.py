"""The bodies of the routes that move snapshots to workers, and files back from them."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from taskyard.model.code.record import Path
from taskyard.model.command.python_spec import BlobName
from taskyard.model.resources import Finite, Natural

BATCH_BYTES = 8 * 1024 * 1024  # a request or an answer takes no further piece or file once it has this much
MOST_IN_A_BATCH = 1000  # pieces or files
INLINE_BYTES = 16 * 1024  # a returned file up to this size needs no piece


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    """The base of these bodies, which reject unknown fields."""


class PieceNames(_Body):
    """The names of some pieces."""

    names: Annotated[list[BlobName], msgspec.Meta(max_length=200_000)]


class MissingPieces(msgspec.Struct):
    """Which of some pieces the server lacks."""

    names: list[str]
    needs_snapshots: bool  # some worker or pool does not have its submitters' files


class Pieces(_Body):
    """The content of some pieces."""

    pieces: Annotated[list[bytes], msgspec.Meta(max_length=MOST_IN_A_BATCH)]


class Diff(msgspec.Struct):
    """A job's uncommitted changes."""

    patch: bytes  # as `git apply` takes it


class WrittenFile(_Body, kw_only=True, omit_defaults=True):
    """A file that a task has written or deleted."""

    path: Path  # relative to the top folder of the project
    digest: BlobName | None = None  # the SHA-256 of its content; None if it was deleted
    size: Natural = 0
    is_executable: bool = False
    modified_at: Finite = 0.0  # by its worker's clock
    content: Annotated[bytes, msgspec.Meta(max_length=INLINE_BYTES)] = b""  # empty unless the file is small
    pieces: list[BlobName] = []  # that hold the content of a larger file, in order


class WrittenFiles(_Body):
    """Changes to one work folder."""

    folder: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]  # tells this one from the job's others
    files: Annotated[list[WrittenFile], msgspec.Meta(max_length=MOST_IN_A_BATCH)]


class FilesQuery(_Body):
    """Where a page of files begins."""

    before: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 2**62  # the `number` of the last file of the page before


class ReturnedFile(msgspec.Struct):
    """A file that the server keeps for a job."""

    number: int  # higher for a file that arrived later
    file: WrittenFile
    earlier: list[str]  # the digests that its path has had before, the latest 100


class FilesPage(msgspec.Struct):
    """Some of a job's returned files, the latest first. A path that several workers wrote comes once for each."""

    files: list[ReturnedFile]  # empty after the last page
    root: bytes  # the top folder of the project, on the submitter's machine
    taken_at: float  # when the job's code was recorded


def batches(pieces: Iterable[bytes]) -> Iterator[Pieces]:
    """Gather pieces into bodies of a bounded size."""
    batch: list[bytes] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= BATCH_BYTES or len(batch) == MOST_IN_A_BATCH:
            yield Pieces(batch)
            batch, size = [], 0
    if batch:
        yield Pieces(batch)
