"""Track the addresses of a server's standbys, so that even one that was added after joining can be found."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from taskyard.model.errors import BadInput
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint, split_address
from taskyard.system.home import SERVERS_FILE, replace_unsynced


class Locator:
    """Keeps an endpoint up to date with every address at which the leading server may be.

    A server that has a standby, or is one, keeps a join string beside its socket, which is then used in place of the
    socket. Addresses that a remote leader has announced are saved in `home`.
    """

    def __init__(self, given: Endpoint, home: str) -> None:
        self.given = given  # what the user named
        self.now = given  # that, with the addresses learnt since
        self.has_standby = False  # whether the cluster is known to have more than one server
        name = f"{given.fingerprint[:16]}-{zlib.crc32(str(given).encode(errors='replace')):08x}"
        beside_socket = os.path.join(os.path.dirname(given.socket), SERVERS_FILE)
        # The file that lists the servers.
        self._path = beside_socket if given.socket else os.path.join(home, "addresses", name)
        self.refresh()

    def refresh(self) -> Endpoint:
        """Read the saved addresses again, and return the endpoint to connect to."""
        given = self.given
        try:
            with open(self._path, encoding="ascii") as file:
                text = file.read()
            if given.socket:
                found = parse_endpoint(text)
                self.now = replace(found, token=given.token or found.token, key=given.key)
            elif not self.has_standby:  # or else this process has heard for itself
                self._take(text.split(","))
            self.has_standby = True
        except (OSError, ValueError):
            if given.socket:
                self.now, self.has_standby = given, False
        return self.now

    def learn(self, addresses: Sequence[str]) -> None:
        """Save the addresses that a leader has just announced. The next command tries that leader's address first."""
        if self.given.socket or not addresses:
            return
        from taskyard.transport import tls

        before = self.now.addresses if self.has_standby else ()
        with suppress(BadInput, OSError):
            self._take([tls.first_address(self.now), *addresses])
            self.has_standby = True
            if self.now.addresses != before:
                tls.Search(self.now).found(self.now.addresses[0])
                os.makedirs(os.path.dirname(os.path.dirname(self._path)), mode=0o700, exist_ok=True)
                os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
                replace_unsynced(self._path, ",".join(self.now.addresses).encode())

    def _take(self, addresses: Sequence[str]) -> None:
        """Check these addresses, and put them ahead of the given ones in `now`."""
        for address in addresses:
            split_address(address)
        self.now = replace(self.given, addresses=tuple(dict.fromkeys([*addresses, *self.given.addresses])))
