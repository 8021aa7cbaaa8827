"""Tiny packages in a local folder of wheels, and projects that depend on them. No test reaches a package index."""

import os
import subprocess
import zipfile
from pathlib import Path

from uv import find_uv_bin

PROJECT = """\
[project]
name = "lab"
version = "1"
requires-python = ">=3.11"
dependencies = ["{requirement}"]

[tool.uv]
no-index = true
find-links = ["wheels"]
"""


def make_wheel(folder, version, name="tiny"):
    """Its module has VERSION, and its program prints that."""
    Path(folder).mkdir(exist_ok=True)
    about = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = '{version}'\ndef main():\n    print(VERSION)\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    with zipfile.ZipFile(Path(folder, f"{name}-{version}-py3-none-any.whl"), "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{about}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{about}/RECORD"]))


def make_project(folder, more=""):
    """Its uv.lock has tiny 1.0, although its folder of wheels has 2.0 as well."""
    make_wheel(folder / "wheels", "1.0")
    (folder / "pyproject.toml").write_text(PROJECT.format(requirement="tiny") + more)
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    subprocess.run([find_uv_bin(), "lock", "--quiet", "--offline", "--no-cache"], cwd=folder, env=env, check=True)
    make_wheel(folder / "wheels", "2.0")
