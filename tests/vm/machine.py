"""A virtual machine with no network. The host reaches it only through guest/agent.py, on a virtual serial port."""

import json
import socket
import subprocess
import time

PATIENCE_SECONDS = 600  # the CPUs are emulated, and the host may be busy


class Machine:
    def __init__(self, system, code, folder):
        """`system` and `code` come from image.py. The machine's own disk and its console's log go in `folder`."""
        self._system, self._code = system, code
        self._disk, self.console = folder / "disk.img", folder / "console.log"
        self._qemu = None
        subprocess.run(["cp", "--sparse=always", system / "disk.img", self._disk], check=True)

    def boot(self):
        self._link, theirs = socket.socketpair()
        self._link.settimeout(PATIENCE_SECONDS)
        self._messages = self._link.makefile("rb")
        command = [
            *("nice", "-n", "5", "setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", "-nodefaults", "-no-reboot"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2048", "-nic", "none", "-display", "none"),
            *("-kernel", self._system / "kernel", "-initrd", self._system / "initrd"),
            *("-append", "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off"),
            # A cut kills only QEMU, so the host need not sync what the guest has written to its disk.
            *("-drive", f"file={self._disk},format=raw,if=virtio,cache=unsafe"),
            *("-drive", f"file={self._code},format=raw,if=virtio,readonly=on"),
            *("-chardev", f"file,id=console,path={self.console},append=on", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=agent,fd={theirs.fileno()}", "-device", "virtio-serial"),
            *("-device", "virtserialport,chardev=agent,name=agent", "-device", "virtio-rng"),
        ]
        with theirs:
            self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        assert self._receive() == {"ready": True}, "the guest did not boot"

    def cut_power(self):
        """Kill QEMU, and with it all that the guest has not written to its disk."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def reboot(self):
        self._send("systemctl reboot", "root", login=False)
        assert self._qemu.wait(PATIENCE_SECONDS) == 0, "QEMU failed"
        self.boot()

    def lines(self, account, command, *, login=False):
        """Yield the lines of a shell command's stdout and stderr as they come. It must succeed, or be cut off."""
        self._send(command, account, login)
        said = []
        while (message := self._receive()) and "line" in message:
            said.append(message["line"])
            yield message["line"]
        was_cut_off = message is None and self._qemu.returncode is not None
        assert was_cut_off or message == {"status": 0}, f"as {account}, `{command}` failed:\n" + "\n".join(said[-40:])

    def run(self, account, command, *, login=False):
        return "\n".join(self.lines(account, command, login=login))

    def until(self, account, condition):
        """Wait until a shell command succeeds."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.run(account, f"if ({condition}) >/dev/null 2>&1; then echo yes; fi") != "yes":
            assert time.monotonic() < deadline, f"as {account}, gave up waiting for `{condition}`"
            time.sleep(0.5)

    def _send(self, command, account, login):
        self._link.sendall(json.dumps({"command": command, "account": account, "login": login}).encode() + b"\n")

    def _receive(self):
        """Return the agent's next message, or None once QEMU has ended."""
        line = self._messages.readline()
        return json.loads(line) if line.endswith(b"\n") else None
