"""The requests for machines that the server reaches over SSH."""

from taskyard.client.connection import Connection
from taskyard.model.machines import MachineView, NewMachine, Removal
from taskyard.model.resources import check_name
from taskyard.transport.http_client import escaped


class MachineClient:
    """Lists, adds and removes machines, on the server that other commands use."""

    def __init__(self) -> None:
        self._connection = Connection(None, None, start=True, revive=False)

    def views(self) -> list[MachineView]:
        """List each machine once."""
        return self._connection.call("GET", "/hosts", list[MachineView])

    def added(self) -> dict[str, MachineView]:
        """Return the machines that were added over SSH, by each name that they were added under."""
        return {name: each for each in self.views() if each.ssh for name in (each.name, *each.workers)}

    def add(self, request: NewMachine) -> None:
        """Have the server begin to connect to a machine."""
        self._connection.call("POST", "/hosts", type(None), request)

    def remove(self, name: str, *, force: bool = False) -> None:
        """Have the server begin to drain a machine and clean it up, with `force` at once."""
        path = f"/hosts/{escaped(check_name(name, 'machine'))}/remove"
        self._connection.call("POST", path, type(None), Removal(force=force))

    @property
    def is_servers_account(self) -> bool:
        """Whether the server runs under this account on this host, so that its `ssh` is set up as ours is."""
        return self._connection.locator.given.socket == self._connection.home.socket
