"""A terminal of 80 columns, for tests that type and read the screen."""

import os
import re
import select
import termios
from subprocess import Popen

from tests.rig import until

PROMPT = "ready> "


class Terminal:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, rig):
        self.keyboard, screen = os.openpty()
        termios.tcsetwinsize(screen, (24, 80))
        env = rig.env | {"PS1": PROMPT, "TERM": "xterm", "HISTFILE": "", "INPUTRC": "/dev/null", "LC_ALL": "C.UTF-8"}
        env = {name: value for name, value in env.items() if name not in ("COLUMNS", "NO_COLOR", "PROMPT_COMMAND")}
        command = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc"]
        self.shell = Popen(command, stdin=screen, stdout=screen, stderr=screen, env=env, cwd=rig.dir)
        os.close(screen)
        self.unread = b""
        self.read_until(PROMPT)

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def read_until(self, text):
        def appeared():
            while text.encode() not in self.unread and select.select([self.keyboard], [], [], 0)[0]:
                self.unread += os.read(self.keyboard, 65536)
            return text.encode() in self.unread

        until(appeared, f"{text!r} on the screen")
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def begin(self, line):
        self.type(line + "\n")
        self.read_until("\n")

    def finish(self):
        """The lines that stay on the screen once the prompt is back."""
        lines = re.sub(r"\x1b\[[0-9;?]*[mhl]", "", self.read_until(PROMPT)).split("\r\n")
        return [line.rpartition("\r")[2].replace("\x1b[K", "") for line in lines[:-1]]

    def run(self, line):
        self.begin(line)
        return self.finish()

    def close(self):
        if self.shell.returncode is None:
            os.close(self.keyboard)
            self.shell.wait()
