"""The names of blobs, which are the large arguments and results of calls. Each name holds a checksum.

An argument is named by its SHA-256. A result is named by `RESULT_PREFIX`, a fixed tag, a unique part and its CRC-32.
The results of release 0.1.0 have only the prefix and a unique part, and cannot be checked.
"""

import os
import zlib

RESULT_PREFIX = "0" * 16
_CHECKED_PREFIX = RESULT_PREFIX + "c32c32c3"
_UNIQUE_DIGITS = 32
_CRC_DIGITS = 8


def result_name(content: bytes) -> str:
    """Make a new name for a result with this content."""
    return f"{_CHECKED_PREFIX}{os.urandom(_UNIQUE_DIGITS // 2).hex()}{zlib.crc32(content):0{_CRC_DIGITS}x}"


def name_for_account(name: str, uid: int) -> str:
    """Rename a result so that no other account can arrive at the same name. The name keeps its checksum."""
    import hashlib  # runners import this module, and do not need OpenSSL

    unique = hashlib.sha256(f"{uid} {name}".encode()).hexdigest()
    if name.startswith(_CHECKED_PREFIX):
        return _CHECKED_PREFIX + unique[:_UNIQUE_DIGITS] + name[-_CRC_DIGITS:]
    return RESULT_PREFIX + unique[len(RESULT_PREFIX) :]


class Checksum:
    """Verifies a blob against the checksum in its name, as its content arrives piece by piece."""

    def __init__(self, name: str) -> None:
        import hashlib

        self._name, self._crc = name, 0
        self._sha256 = None if name.startswith(RESULT_PREFIX) else hashlib.sha256()

    def update(self, piece: bytes) -> None:
        """Add the next piece of content."""
        if self._sha256:
            self._sha256.update(piece)
        else:
            self._crc = zlib.crc32(piece, self._crc)

    def matches(self) -> bool:
        """Return whether the content so far fits the name. A name that has no checksum fits anything."""
        if self._sha256:
            return self._sha256.hexdigest() == self._name
        return not self._name.startswith(_CHECKED_PREFIX) or self._name.endswith(f"{self._crc:0{_CRC_DIGITS}x}")
