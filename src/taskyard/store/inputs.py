"""Piped input on its way to a task: one file for each piece, named by its offset. An empty one marks the end."""

import errno
from pathlib import Path

from taskyard.store.database import Store, make_folder, sync_path


class InputFiles:
    def __init__(self, store: Store) -> None:
        self._store, self._root = store, store.folder / "input"

    def jobs(self) -> list[int]:
        return [int(folder.name) for folder in self._root.glob("[0-9]*")]

    def _pieces(self, job: int) -> list[Path]:
        return sorted((self._root / str(job)).glob("[0-9]*"), key=lambda piece: int(piece.name))

    def extent(self, job: int) -> tuple[int, int]:
        """The offsets between which input is held."""
        pieces = self._pieces(job)
        return (int(pieces[0].name), int(pieces[-1].name) + pieces[-1].stat().st_size) if pieces else (0, 0)

    def ends_at(self, job: int, last: int) -> bool:
        """`last` is the end of the extent, where only the empty piece can lie."""
        return (self._root / str(job) / str(last)).exists()

    def add(self, job: int, offset: int, data: bytes) -> None:
        folder, new = self._root / str(job), self._store.scratch / "input.new"
        make_folder(folder)
        new.write_bytes(data)
        sync_path(new)
        new.replace(folder / str(offset))
        sync_path(folder)

    def take(self, job: int, offset: int) -> bytes | None:
        """The piece at `offset`, if it has come. The task has read all before it, so those are deleted."""
        pieces = self._pieces(job)
        for piece in pieces[:-1]:
            if int(piece.name) < offset:
                self._store.delete_file(piece)
        return next((piece.read_bytes() for piece in pieces if int(piece.name) == offset), None)

    def delete(self, job: int) -> None:
        for piece in self._pieces(job):
            self._store.delete_file(piece)
        try:
            (self._root / str(job)).rmdir()
        except OSError as error:
            # The job was sent nothing, or this leader has been replaced and so could delete nothing.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise
