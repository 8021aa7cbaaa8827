"""The names of blobs, which are the files that hold the large functions, arguments and results of calls.

| Blob | Name |
|---|---|
| one pickle from a client, such as a function | its SHA-256 |
| one pickle from a runner, such as an exception | `RESULT_PREFIX`, a tag, a unique part and its CRC-32 |
| a segment of arguments | `ARGUMENTS_PREFIX`, a tag that says whether it is synced, one for its client, a unique part |
| a segment of results | `RESULT_PREFIX`, a tag that says whether it is synced, and a unique part |

The name of a segment has no checksum, since each reference to a value in it has one. The results of release 0.1.0 have
only the prefix and a unique part, and cannot be checked.
"""

import os
import re
import zlib

RESULT_PREFIX = "0" * 16
ARGUMENTS_PREFIX = "1" * 16
_CHECKED_PREFIX = RESULT_PREFIX + "c32c32c3"
_UNSYNCED_TAG, _SYNCED_TAG = "5e65e600", "5e65e601"
_UNSYNCED = ARGUMENTS_PREFIX + _UNSYNCED_TAG, RESULT_PREFIX + _UNSYNCED_TAG
_SEGMENTS = (*_UNSYNCED, ARGUMENTS_PREFIX + _SYNCED_TAG, RESULT_PREFIX + _SYNCED_TAG)
_SEGMENT_PATTERN = f"(?:{'|'.join(_SEGMENTS)})[0-9a-f]{{40}}".encode()
_NAME_DIGITS = 64
_UNIQUE_DIGITS = 32
_CRC_DIGITS = 8
_CLIENT_DIGITS = 12


def _hashed(text: str) -> str:
    import hashlib  # runners import this module, and do not need OpenSSL

    return hashlib.sha256(text.encode()).hexdigest()


def result_name(content: bytes) -> str:
    """Make a new name for a result with this content."""
    return f"{_CHECKED_PREFIX}{os.urandom(_UNIQUE_DIGITS // 2).hex()}{zlib.crc32(content):0{_CRC_DIGITS}x}"


def name_for_account(name: str, uid: int) -> str:
    """Rename a result so that no other account can arrive at the same name. The name keeps its checksum."""
    unique = _hashed(f"{uid} {name}")
    if name.startswith(_CHECKED_PREFIX):
        return _CHECKED_PREFIX + unique[:_UNIQUE_DIGITS] + name[-_CRC_DIGITS:]
    return RESULT_PREFIX + unique[len(RESULT_PREFIX) :]


def results_segment(secret: str, *, is_synced: bool) -> str:
    """Name a segment of results. Nobody can arrive at the name without knowing `secret`."""
    return (RESULT_PREFIX + (_SYNCED_TAG if is_synced else _UNSYNCED_TAG) + _hashed(secret))[:_NAME_DIGITS]


def arguments_prefix(client: str, *, is_synced: bool) -> str:
    """Return how the names of the segments of this client process begin."""
    return ARGUMENTS_PREFIX + (_SYNCED_TAG if is_synced else _UNSYNCED_TAG) + _hashed(client)[:_CLIENT_DIGITS]


def arguments_segment(prefix: str, secret: str) -> str:
    """Name a segment of arguments, given its `arguments_prefix`. Nobody can arrive at the name without `secret`."""
    return (prefix + _hashed(secret))[:_NAME_DIGITS]


def find_segments(item: bytes) -> list[int]:
    """Return the indexes in a pickled call at which the name of a segment begins."""
    return [found.start() for found in re.finditer(_SEGMENT_PATTERN, item)]


def is_segment(name: str) -> bool:
    """Return whether a blob is a segment, of arguments or of results."""
    return name.startswith(_SEGMENTS)


def is_argument_segment(name: str) -> bool:
    """Return whether a blob is a segment of arguments."""
    return name.startswith(ARGUMENTS_PREFIX) and is_segment(name)


def is_result_segment(name: str) -> bool:
    """Return whether this is a well-formed name of a segment of results."""
    return name.startswith(RESULT_PREFIX) and re.fullmatch(_SEGMENT_PATTERN, name.encode()) is not None


def must_sync(name: str) -> bool:
    """Return whether a blob must be synced to the server's disk before anything refers to it."""
    return not name.startswith(_UNSYNCED)


class Checksum:
    """Verifies a blob against the checksum in its name, as its content arrives piece by piece."""

    def __init__(self, name: str) -> None:
        import hashlib

        self._name = name
        self._crc = 0 if name.startswith(_CHECKED_PREFIX) else None
        self._sha256 = None if name.startswith(RESULT_PREFIX) or is_segment(name) else hashlib.sha256()

    def update(self, piece: bytes | memoryview) -> None:
        """Add the next piece of content."""
        if self._sha256:
            self._sha256.update(piece)
        elif self._crc is not None:
            self._crc = zlib.crc32(piece, self._crc)

    def matches(self) -> bool:
        """Return whether the content so far fits the name. A name that has no checksum fits anything."""
        if self._sha256:
            return self._sha256.hexdigest() == self._name
        return self._crc is None or self._name.endswith(f"{self._crc:0{_CRC_DIGITS}x}")
