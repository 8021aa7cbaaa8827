"""Run the terminal sessions in the docs, and compare what they print with what the page shows.

docs/development/documentation.md explains the kinds of code block, and how to record new output.
"""

import getpass
import os
import re
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.rig import PATIENCE_SECONDS, needs

ROOT = Path(__file__).parent.parent
RECORDING = bool(os.environ.get("TASKYARD_TEST_RECORD"))

_BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_PROMPT = r"(?:\w+@\w+)?\$ "
_COMMAND_AND_OUTPUT = re.compile(rf"^({_PROMPT})((?:.*\\\n)*.*)\n((?:(?!{_PROMPT}).*\n)*)", re.MULTILINE)
_ONLY_LOOKS = re.compile(r"taskyard (ls|why|queues|workers|pools|logs|show|usage)\b|squeue")
# `run` and `wait` explain a wait that lasts a few seconds, as any may on a busy machine.
_UNASKED_WHY = re.compile(
    r"^Job \d+ has .*\n(  .*\n)*((Place in|Expected|No expected|Likely|With --).*\n)*", re.MULTILINE
)
_VARYING = {
    r"\((\d+\w\w in line|ends)[^)]*\)": "",  # a list has forecasts only if they are ready within a moment
    r"taskyard://\S+": "JOIN",
    r"\((job \d+|\d+ jobs): .*\)": "(COUNTS)",  # the scheduler may act before a command reports
    r"\d{4}-\d\d-\d\d [\d:]+(,\d+)?": "TIME ",  # a time has its date only if it is on another day
    r"listening on [\d.:]+": "ADDRESS",
    r"[\d.]+%": "PERCENT",
    r"Taskyard \d[\w.]*": "RELEASE",
    r"\d\d:\d\d:\d\d|\b(\d+(\.\d+)?(ms|s|m|h)\b ?|\d+[hm]\d+[ms])+": "TIME ",
    r"\b\d+(\.\d+)?[BKMGT]\b": "SIZE",
    r"\bpid \d+": "PID",
    rf"\b(alice|{re.escape(getpass.getuser())})\b": "USER",
    rf"\b(box|{re.escape(socket.gethostname())})\b": "HOST",
    r"(?<!\S)/[\w./-]+": "PATH",
}
_END = "\0exit status "


@dataclass
class Step:
    """One command of a `console` block, or a whole `sh` block, whose output is not shown."""

    login: str  # such as "alice@box", where the prompt names one
    command: str
    shown: str | None
    span: tuple[int, int] = (0, 0)  # where the shown output is in the page


class Shell:
    """A bash on two CPUs. It stays open between commands, so that variables and background processes last."""

    def __init__(self, start):
        cpus = sorted(os.sched_getaffinity(0))[:2]
        needs(len(cpus) == 2 and shutil.which("bash"), "bash and two CPUs")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = start(["taskset", "--cpu-list", ",".join(map(str, cpus)), "bash"], text=True, **pipes)

    @classmethod
    def of(cls, login):
        """Open one for an account on a made-up machine."""
        return cls(lambda command, **pipes: login.spawn("shell", *command, **pipes))

    def run(self, command):
        """Return the exit status, and both output streams as a terminal would mix them."""
        self._process.stdin.write(f"{{ {command}\n}} < /dev/null; printf '\\0{_END[1:]}%s\\n' $?\n")
        self._process.stdin.flush()
        printed = ""
        for line in self._process.stdout:
            text, ended, status = line.partition(_END)
            printed += text
            if ended:
                return int(status), printed
        raise AssertionError(f"a command failed in:\n{command}\n{printed}")


def steps(page):
    for block in _BLOCK.finditer(text := (ROOT / page).read_text("utf-8")):
        if block[1] == "sh":
            yield Step("", block[2], None)
        else:
            for found in _COMMAND_AND_OUTPUT.finditer(text, *block.span(2)):
                yield Step(found[1].removesuffix("$ "), found[2], found[3], found.span(3))


def matches(shown, printed):
    """Compare, ignoring spacing and values that vary between runs. In `shown`, `...` stands for any text."""

    def steady(text):
        for pattern, name in _VARYING.items():
            text = re.sub(pattern, name, text)
        return "".join(text.split())

    return re.fullmatch(".*".join(map(re.escape, steady(shown).split("..."))), steady(printed)) is not None


class Session:
    """The steps of one page. While recording, output that differs is written into the page."""

    def __init__(self, page):
        self._path, self._recorded = ROOT / page, []
        self.steps = list(steps(page))
        assert self.steps

    def perform(self, step, shell, command=None):
        """Run a step, or `command` in its place, and return what it printed."""
        command = command or step.command
        if step.shown is None:
            return shell.run(f"set -e\n{command}set +e")[1]
        # A command that only looks may come before the scheduler has acted, so it is repeated until it agrees.
        patience_seconds = (3 if RECORDING else PATIENCE_SECONDS) if _ONLY_LOOKS.match(step.command) else 0
        deadline = time.monotonic() + patience_seconds
        while True:
            status, printed = shell.run(command)
            assert status == 0 or printed, f"{step.command} failed without a word"
            if " why " not in step.command:
                printed = _UNASKED_WHY.sub("", printed)
            if matches(step.shown, printed):
                return printed
            if time.monotonic() >= deadline:
                break
        assert RECORDING, f"$ {step.command}\n--- the page shows\n{step.shown}--- but it printed\n{printed}"
        self._recorded.append((step.span, printed))
        return printed

    def save(self):
        if self._recorded:
            text = self._path.read_text("utf-8")
            for (start, end), printed in reversed(self._recorded):
                shortened = re.sub(r"([0-9a-f]{4})[0-9a-f]{28,}", r"\1…", printed)  # tokens and fingerprints
                text = text[:start] + "".join(f"{line.rstrip()}\n" for line in shortened.splitlines()) + text[end:]
            self._path.write_text(text, "utf-8")
