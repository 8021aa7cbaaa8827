"""Jobs in an environment that the worker has already built, from a local wheel and with no index."""

import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.features.ratios import overhead
from benchmarks.measuring import Plan, Result, expect
from benchmarks.servers import running

_WHEEL = {
    "tiny-1.data/scripts/tiny": "#!/bin/sh\necho tiny\n",
    "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
    "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "tiny-1.dist-info/RECORD": "",
}


def requirements(plan: Plan) -> Iterator[Result]:
    """`run --requirements` with a cached environment, against a plain `run`."""
    with running(plan.disk) as server, tempfile.TemporaryDirectory(dir=plan.disk) as folder:
        with zipfile.ZipFile(Path(folder, "tiny-1-py3-none-any.whl"), "w") as wheel:
            for name, text in _WHEEL.items():
                wheel.writestr(name, text)
        (file := Path(folder, "requirements.txt")).write_text(f"--no-index\n--find-links {folder}\ntiny==1\n")
        options = ["--requirements", str(file), "--env", "UV_OFFLINE=1"]
        expect(server.cli("run", *options, "--", "tiny")[1], "tiny\n", "the output of the wheel's program")

        for what, array in (("one task", []), (f"{plan.size(1000):,} tasks", ["--array", f"1-{plan.size(1000)}"])):
            work = f"`run --requirements` of {what}, cached: time over a plain `run`"
            ours, plain = partial(server.seconds_to_run, *options, *array), partial(server.seconds_to_run, *array)
            yield overhead(plan, work, 1.5, ours, plain, short=not array)
