"""Run Python on the SQLite of RHEL 8 or 9, from conda-forge's builds.

`python -m tests.store.old_sqlite install` gets them, with micromamba and gcc.
`python -m tests.store.old_sqlite 3.26 tests/store` runs pytest with these arguments on one of them.
"""

import os
import subprocess
import sys
from pathlib import Path

VERSIONS = ("3.26", "3.34")
FOLDER = Path(os.environ.get("TASKYARD_TEST_SQLITES") or Path(__file__).parents[2] / ".venv-engines/sqlite")
# A Python that was built against a later SQLite links to these two. Taskyard never calls them.
_STUBS = "#include <stdlib.h>\nvoid sqlite3_serialize(void) { abort(); }\nvoid sqlite3_deserialize(void) { abort(); }\n"


def is_installed():
    return (FOLDER / "stubs.so").exists()


def install():
    for version in VERSIONS:
        create = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--prefix", FOLDER / version]
        subprocess.run([*create, "--override-channels", "--channel", "conda-forge", f"sqlite={version}"], check=True)
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-o", FOLDER / "stubs.so", "-"], input=_STUBS, text=True, check=True
    )


def environment(version):
    """The variables under which this Python uses that version."""
    variables = {"LD_PRELOAD": f"{FOLDER / version / 'lib/libsqlite3.so.0'}:{FOLDER / 'stubs.so'}"}
    probe = [sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"]
    found = subprocess.check_output(probe, env=os.environ | variables, text=True)
    assert found.startswith(f"{version}."), f"this Python has SQLite {found.strip()} built in"
    return variables


if __name__ == "__main__":
    if not is_installed():
        install()
    if sys.argv[1] != "install":
        os.execve(
            sys.executable, [sys.executable, "-m", "pytest", *sys.argv[2:]], os.environ | environment(sys.argv[1])
        )
