"""Run the host's commands in the guest, one at a time. Each message on the virtual serial port is a line of JSON."""

import json
import pwd
import subprocess
import time
from pathlib import Path

PORT = Path("/dev/virtio-ports/agent")


def start(command, account, login):
    """With `login`, the command gets a session from logind. Without, logind never hears of it."""
    entry = pwd.getpwnam(account)
    become = ["setpriv", "--reset-env", f"--reuid={entry.pw_uid}", f"--regid={entry.pw_gid}", "--init-groups"]
    words = ["su", "--login", account, "-c", command] if login else [*become, "sh", "-c", command]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, cwd=entry.pw_dir, text=True, errors="replace", **pipes)


def main():
    while not PORT.exists():
        time.sleep(0.05)
    with open(PORT, "r+b", buffering=0) as port:

        def send(**message):
            data = json.dumps(message).encode() + b"\n"
            while data:
                data = data[port.write(data) :]

        send(ready=True)
        for request in open(port.fileno(), "rb", closefd=False):  # noqa: SIM115
            with start(**json.loads(request)) as process:
                for line in process.stdout:
                    send(line=line.rstrip("\n"))
            send(status=process.returncode)


if __name__ == "__main__":
    main()
