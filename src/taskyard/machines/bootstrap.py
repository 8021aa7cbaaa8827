"""Install Taskyard in an account unless it has this release, and then run `link.py` in this process.

The server sends this file's text to the machine's own Python, so it uses only the standard library. It reads a JSON
request from stdin, and prints events, each as a line after MARK, since a login script may print lines too.
"""

import json
import os
import select
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MARK = "taskyard-event "
_SILENCE_SECONDS = 120.0  # after which the connection counts as broken
_IMPORTS = "import taskyard.worker.agent.__main__, taskyard.machines.link, taskyard.cli.main"
_PROGRAM = '#!/bin/sh\nexec "$(dirname "$0")/python" -P -m taskyard "$@"\n'


class InstallError(Exception):
    """The release cannot be installed. The message says why."""


def announce(event: str, text: str = "") -> None:
    """Tell the server of an event: "started" asks for the request, "send" for the bundle. Others end this part."""
    print(f"\n{MARK}{json.dumps([event, text])}", flush=True)


def _receive() -> Iterator[bytes]:
    """Yield the pieces of the next message on stdin, which comes after its length."""
    yield from _read(int.from_bytes(b"".join(_read(8)), "big"))


def _read(count: int) -> Iterator[bytes]:
    """Yield exactly this many bytes from stdin, in pieces."""
    while count:
        if not (select.select([0], [], [], _SILENCE_SECONDS)[0] and (piece := os.read(0, min(count, 2**20)))):
            raise InstallError("the connection broke")
        count -= len(piece)
        yield piece


def _failure_of(*command: str | Path) -> str:
    """Run a command. Return nothing if it succeeds, and otherwise the end of its stderr."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        return f"{command[0]}: {error.strerror}"
    said = " ".join(" ".join(done.stderr.decode(errors="replace").splitlines()[-4:]).split())[-900:]
    return (said or f"{command[0]} exited with {done.returncode}") if done.returncode else ""


def _install(release: Path, platform: str) -> None:
    """Make a virtual environment in `release`, and fill it from the bundle.

    The bundle's dependencies are used if they work here. Otherwise they come from the machine's package index.
    """
    venv.EnvBuilder(symlinks=True).create(release)
    (site,) = release.glob("lib/*/site-packages")
    python, unpacked, uv = release / "bin/python", release / "bundle", release / "bin/uv"
    announce("send")
    with tempfile.TemporaryFile(dir=release) as file:
        file.writelines(_receive())
        zipfile.ZipFile(file).extractall(unpacked)
    (wheel,) = (unpacked / "wheel").iterdir()
    with suppress(FileNotFoundError):
        (unpacked / "bin/uv").rename(uv).chmod(0o700)
    own_platform = sysconfig.get_config_var("EXT_SUFFIX")
    misfit = f"they are for {platform.split('.')[1]}, and its Python is {own_platform.split('.')[1]}"
    if own_platform == platform:
        zipfile.ZipFile(wheel).extractall(unpacked / "site")
        (unpacked / "site").rename(site)
        misfit = _failure_of(python, "-I", "-c", _IMPORTS)
    if misfit:
        shutil.rmtree(site)
        if not _failure_of(uv, "--version"):
            problem = _failure_of(
                uv.rename(unpacked / "uv"), "pip", "install", "--no-cache", f"--python={python}", wheel
            )
        else:
            uv.unlink(missing_ok=True)
            problem = _failure_of(sys.executable, "-m", "pip", "install", "--no-cache-dir", f"--target={site}", wheel)
        if problem := problem or _failure_of(python, "-I", "-c", _IMPORTS):
            raise InstallError(
                f"the server's packages do not work there ({misfit}), and fetching others failed: {problem}"
            )
    shutil.rmtree(unpacked)
    (release / "bin/taskyard").write_text(_PROGRAM)
    (release / "bin/taskyard").chmod(0o700)


def _provide(folder: Path, name: str, platform: str) -> Path:
    """Return the folder of a release that works, after installing it if there is none. A failure leaves nothing."""
    releases = folder / "releases"
    for ready in releases.glob(f"{name}-*/ready"):
        is_same_python = ready.read_bytes() == os.fsencode(sys.executable + sys.version)
        if is_same_python and not _failure_of(ready.parent / "bin/python", "-I", "-c", _IMPORTS):
            return ready.parent
    release = releases / f"{name}-{os.urandom(3).hex()}"
    try:
        for each in (folder.parent, folder, releases, release):
            each.mkdir(0o700, exist_ok=True)
        _install(release, platform)
        (release / "ready").write_bytes(os.fsencode(sys.executable + sys.version))
    except BaseException:
        shutil.rmtree(release, ignore_errors=True)
        with suppress(OSError):
            for each in (releases, folder, folder.parent):
                each.rmdir()
        raise
    return release


def main() -> None:
    """Serve the request on stdin."""
    announce("started")
    try:
        request = json.loads(b"".join(_receive()))
        folder = Path.home() / ".taskyard" / request["id"]
        python = str(_provide(folder, request["release"], request["platform"]) / "bin/python")
        os.execv(python, [python, "-I", "-m", "taskyard.machines.link", str(folder)])
    except (InstallError, OSError, zipfile.BadZipFile) as error:
        announce("failed", str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
