"""The Python environment that `--requirements` asks for."""

from typing import Annotated, Literal

import msgspec

from taskyard.model.limits import MAX_ENVIRONMENT_BYTES

MAX_UNPACKED_BYTES = 32 * MAX_ENVIRONMENT_BYTES
ABOUT = "about.json"  # the file in which a built environment has its `About`
_Text = Annotated[str, msgspec.Meta(max_length=4096, pattern=r"^[^\x00]*$")]


class Environment(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The files that describe an environment, as they were at submission."""

    # "lock" installs a uv.lock as it is, "checked-lock" first checks it against pyproject.toml, and "list" resolves
    # the requirements in `file`.
    kind: Literal["lock", "checked-lock", "list"]
    file: _Text  # the name of the file that was given
    folder: _Text  # where that file is, relative to the job's directory
    # A map from each path, relative to `folder`, to its content: MessagePack, compressed with zlib.
    files: Annotated[bytes, msgspec.Meta(max_length=MAX_ENVIRONMENT_BYTES)]
    python: _Text = ""  # the version that it must have, such as 3.12; by default the worker's, if that is allowed
    requires_python: _Text = ""  # the versions that the project allows, such as >=3.11
    local: _Text = ""  # identifies the state of the packages that it installs from local paths; empty if it has none


class About(msgspec.Struct):
    """What a build has found out about its environment."""

    python: str  # its version, such as 3.12
    path: list[str]  # its sys.path
    # The project's own packages, relative to the requirements file. Tasks import these from their own copy.
    sources: list[str]
