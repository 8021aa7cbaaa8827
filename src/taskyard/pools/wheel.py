"""Pack the running copy of Taskyard as a wheel, for machines that do not have it installed."""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_WHEEL = b"Wheel-Version: 1.0\nGenerator: taskyard\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_wheel() -> tuple[str, bytes]:
    """Build the wheel, and return its file name and its content.

    Ray caches by name, so the name's build tag is a hash of the content.
    """
    installed = distribution("taskyard")
    release = f"taskyard-{installed.version}"
    paths = [path for path in sorted(_PACKAGE.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    files = {f"taskyard/{path.relative_to(_PACKAGE)}": (path.read_bytes(), path.stat().st_mode) for path in paths}
    about = {name: (installed.read_text(name) or "").encode() for name in ("METADATA", "entry_points.txt")}
    files |= {f"{release}.dist-info/{name}": (text, 0o100644) for name, text in (about | {"WHEEL": _WHEEL}).items()}
    record = f"{release}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, (content, _) in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode(), 0o100644

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, (content, mode) in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return f"{release}-0{hashlib.sha256(files[record][0]).hexdigest()[:16]}-py3-none-any.whl", packed.getvalue()


def _digest(content: bytes) -> str:
    """Return a file's hash in the form that a wheel's RECORD uses."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
