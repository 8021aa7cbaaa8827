"""Reach a machine with the system's `ssh`, install this release there if need be, and open a tunnel to it."""

import asyncio
import json
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import msgspec

from taskyard.machines import bootstrap
from taskyard.machines.bundle import Bundle
from taskyard.machines.tunnel import SILENCE_SECONDS, Tunnel
from taskyard.model.errors import TaskyardError
from taskyard.model.machines import MachineRecord, NewMachine
from taskyard.model.text import printable
from taskyard.system.home import account_name

_SOURCE = Path(bootstrap.__file__).read_bytes()
# Everything else, the checking of host keys included, is left to the user's configuration.
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=4", "ControlMaster=no"),
    *("RemoteCommand=none", "ClearAllForwardings=yes", "PermitLocalCommand=no"),
)
_SSH_FAILED, _NO_PYTHON = 255, 97  # exit statuses
_NEWEST_MINOR = 15  # of the Pythons that are looked for by name
_STEP_SECONDS = 900.0  # for one step of an installation, which may download packages


def command(machine: NewMachine) -> list[str]:
    """Return the command that runs `bootstrap.py` on a machine, once that file is sent to its stdin.

    It prefers the server's version of Python, which the bundle and Python calls need. The script is one line with no
    single quote, so that every login shell passes it on.
    """
    versions = dict.fromkeys([sys.version_info.minor, *range(_NEWEST_MINOR, 10, -1)])
    own, *others = (f"python3.{minor} ~/.local/bin/python3.{minor}" for minor in versions)
    usual = (
        "python3 python ~/miniforge3/bin/python ~/miniconda3/bin/python ~/anaconda3/bin/python /opt/conda/bin/python"
    )
    script = (
        f"for p in {machine.python or ' '.join([own, usual, *others])}; do"
        ' "$p" -c "import sys; sys.exit(sys.version_info < (3, 11))" </dev/null >/dev/null 2>&1 &&'
        f' exec "$p" -I -c "import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))"; done; exit {_NO_PYTHON}'
    )
    options = [f"-o{option}" for option in _OPTIONS]
    return ["ssh", "-T", "-a", "-x", *options, "--", machine.destination, f"exec sh -c '{script}'"]


@asynccontextmanager
async def connect(machine: MachineRecord, bundle: Bundle, on_install: Callable[[], None]) -> AsyncIterator[Tunnel]:
    """Yield a tunnel to a machine's `link.py`, and end `ssh` afterwards.

    If that fails, or the block raises OSError, raise a TaskyardError that says why.
    """
    request = machine.request
    agent = {"SSH_AUTH_SOCK": request.agent} if os.path.exists(request.agent) else {}
    try:
        process = await asyncio.create_subprocess_exec(
            *command(request), stdin=PIPE, stdout=PIPE, stderr=PIPE, env=os.environ | agent, start_new_session=True
        )
    except OSError as error:
        raise TaskyardError(f"the server cannot run ssh: {error.strerror}. Install OpenSSH's client there.") from None
    assert process.stdin and process.stdout and process.stderr
    said = bytearray()
    listening = asyncio.create_task(_keep_end(process.stderr, said))
    try:
        await _bootstrap(process.stdout, process.stdin, machine, bundle, on_install)
        yield Tunnel(process.stdout, process.stdin.write)
    except TimeoutError:
        raise TaskyardError(
            f"it has not answered for {SILENCE_SECONDS:g}s. Its tasks carry on, and the server keeps trying."
        ) from None
    except (OSError, ValueError, RuntimeError, msgspec.DecodeError) as error:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(listening, process.wait()), 2)
        raise TaskyardError(_explain(request, process.returncode, bytes(said), error)) from None
    finally:
        listening.cancel()
        process.stdin.close()
        with suppress(ProcessLookupError):
            process.terminate()


async def _keep_end(stream: asyncio.StreamReader, kept: bytearray) -> None:
    """Read a stream to its end, and keep its last few lines."""
    while data := await stream.read(4096):
        kept[:] = (kept + data)[-2048:]


async def _bootstrap(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    machine: MachineRecord,
    bundle: Bundle,
    on_install: Callable[[], None],
) -> None:
    """Send `bootstrap.py` and serve it, until it has started the link."""
    writer.write(_SOURCE)
    while line := await _next_line(reader):
        if not line.startswith(mark := bootstrap.MARK.encode()):
            continue
        event, text = msgspec.json.decode(line[len(mark) :], type=tuple[str, str])
        if event == "started":
            request = json.dumps({"id": machine.id, "release": bundle.release, "platform": bundle.platform}).encode()
            writer.write(len(request).to_bytes(8) + request)
        elif event == "send":
            on_install()
            with suppress(OSError, RuntimeError):  # it has failed meanwhile, and its next event says why
                await _send_file(writer, await _packed(bundle))
        elif event == "linked":
            return
        else:
            raise TaskyardError(f"cannot install Taskyard there: {printable(text[:1500]).rstrip('.')}.")
    raise ConnectionError("it closed the connection")


async def _next_line(reader: asyncio.StreamReader) -> bytes:
    """Read the next line that `bootstrap.py` prints. Raise TaskyardError if its present step takes too long."""
    try:
        return await asyncio.wait_for(reader.readline(), _STEP_SECONDS)
    except TimeoutError:
        raise TaskyardError(
            f"the installation has made no progress for {_STEP_SECONDS:g}s. Check that machine's disk and network."
        ) from None


async def _packed(bundle: Bundle) -> int:
    """Return a descriptor of the bundle's archive."""
    try:
        return await asyncio.to_thread(bundle.descriptor)
    except OSError as error:
        raise TaskyardError(f"the server cannot pack its release: {error.strerror}.") from None


async def _send_file(writer: asyncio.StreamWriter, descriptor: int) -> None:
    """Send a file after its length."""
    size = os.fstat(descriptor).st_size
    writer.write(size.to_bytes(8))
    for offset in range(0, size, 2**20):
        writer.write(os.pread(descriptor, 2**20, offset))
        await writer.drain()


def _explain(machine: NewMachine, status: int | None, said: bytes, error: Exception) -> str:
    """Say why a connection has failed or ended, from the exit status of `ssh` and the end of its stderr."""
    lines = [line.strip() for line in said.decode(errors="replace").splitlines() if line.strip()]
    words = printable(" ".join(lines[-3:]) or str(error)).rstrip(".")
    if status == _NO_PYTHON:
        what = f"{machine.python} is not" if machine.python else "it has no"
        return f"{what} Python 3.11 or later. Install that there, or give its path with --python."
    if status == _SSH_FAILED:
        return (
            f"ssh failed: {words}. Check that `ssh {machine.destination}` works without a prompt for"
            f" {account_name()} on {socket.gethostname()}."
        )
    return f"the connection ended: {words}."
