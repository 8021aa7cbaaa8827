"""Each script in `differential/` prints the same with `taskyard.Executor` as with `ProcessPoolExecutor`.

A script whose name begins with `refused_` shares something that only a forked process can, and must fail clearly.
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rig import PATIENCE_SECONDS

FOLDER = Path(__file__).with_name("differential")
COMMANDS = {path.stem: [path] for path in sorted(FOLDER.glob("*.py")) if path.stem != "chosen"} | {
    "argv": [FOLDER / "argv.py", "--lr", "0.5"],
    "interpreter_flags": ["-OO", "-bb", "-Xutf8", FOLDER / "interpreter_flags.py"],
    "run_as_a_module": ["-m", "project.tool"],
    "run_as_a_string": ["-c", (FOLDER / "monkeypatches.py").read_text()],
}
REFUSALS = {
    "refused_module_variable": "The script has set project.config.DATA to a value that cannot be sent",
    "refused_open_file": "work() uses `out`, which cannot be sent",
    "refused_pipe": "multiprocessing.Pipe cannot be sent",
    "refused_shared_array": "initializer or its arguments cannot be sent",
    "refused_shared_counter": "work() uses `counter`, which cannot be sent",
    "refused_write_to_shared_memory": "destination is read-only",
}


def _run_with_both(bench, name):
    """The exit status, stdout and stderr with the standard pool, and those with Taskyard."""
    with ExitStack() as stack:
        processes = []
        for pool in ("standard", "taskyard"):
            (folder := bench.dir / pool).mkdir()
            env = bench.rig.env | {"POOL": pool, "PYTHONPATH": str(FOLDER), "PWD": str(folder)}
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen([sys.executable, *COMMANDS[name]], cwd=folder, env=env, text=True, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=PATIENCE_SECONDS) for process in processes]
    standard, ours = [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]
    assert standard[0] == 0 and standard[1], standard[2]
    return standard, ours


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in REFUSALS])
def test_a_script_prints_the_same(shared, name):
    standard, ours = _run_with_both(shared, name)
    assert ours[:2] == standard[:2], ours[2]


@pytest.mark.parametrize("name", REFUSALS)
def test_a_script_that_needs_a_fork_fails_and_says_why(shared, name):
    _, (status, printed, errors) = _run_with_both(shared, name)
    assert (status, printed) == (1, "")
    assert REFUSALS[name] in errors
