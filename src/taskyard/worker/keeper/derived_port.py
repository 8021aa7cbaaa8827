"""Keep two of Slurm's jobs on one host from deriving the same port from their ids.

PyTorch Lightning listens on 15000 plus the last four digits of SLURM_JOB_ID, unless MASTER_PORT is set. That variable
is set only for a job whose port another has, since submitit and others take it as a sign that the rest are set too.
"""

import os
import socket
from contextlib import suppress

from taskyard.model.resources import DERIVED_PORTS, SPARE_PORT_VARIABLE, SPARE_PORTS


class DerivedPort:
    """One attempt's claim on a port. The claim is an abstract socket, so it ends with this process at the latest."""

    def __init__(self) -> None:
        self._claim: socket.socket | None = None

    def claim(self, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Claim the port that follows from the job's id, or else a spare one. Return the variables that this needs."""
        self.release()
        digits = environment.get(b"SLURM_JOB_ID", b"")[-4:]
        if b"MASTER_PORT" in environment or not digits.isdigit() or self._take(DERIVED_PORTS[int(digits)]):
            return {}
        start = os.getpid() % len(SPARE_PORTS)
        for port in (*SPARE_PORTS[start:], *SPARE_PORTS[:start]):
            if _is_free(port) and self._take(port):
                return dict.fromkeys((b"MASTER_PORT", SPARE_PORT_VARIABLE.encode()), b"%d" % port)
        return {}

    def release(self) -> None:
        """Give up the claim, if there is one."""
        if self._claim:
            self._claim.close()
            self._claim = None

    def _take(self, port: int) -> bool:
        """Claim a port, and return False if another attempt on this host has it."""
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(b"\0taskyard-port-%d" % port)
        except OSError:
            self.release()
        return self._claim is not None


def _is_free(port: int) -> bool:
    """Return whether no program has this TCP port now."""
    with suppress(OSError), socket.socket() as probe:
        probe.bind(("0.0.0.0", port))
        return True
    return False
