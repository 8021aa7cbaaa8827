"""A laptop with a server, and made-up machines that have sshd and the system's Python, but nothing of Taskyard."""

import json
import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import taskyard
from tests.bare_machine import code_folders
from tests.machines import Cable, Machine
from tests.rig import needs, until

SSHD, SYSTEM_PYTHON = "/usr/sbin/sshd", "/usr/bin/python3"
# Forwarding is off, as on many hardened machines. ~/bin has the stand-ins for systemd's programs.
_SSHD_CONFIG = """\
ListenAddress {address}
HostKey /run/host_key
PidFile none
UsePAM no
PasswordAuthentication no
DisableForwarding yes
SetEnv PATH=/home/alice/bin:/usr/bin:/bin PIP_NO_INDEX=1 UV_OFFLINE=1 CUDA_VISIBLE_DEVICES=
"""
# Runs what a unit says, as systemd does at its start and after a reboot.
_SYSTEMCTL = """#!/bin/sh
[ "$2" = start ] || exit 0
unit=$(ls ~/.config/systemd/user/*.service)
command="env -i $(sed -n 's/^Environment=//p' "$unit") $(sed -n 's/^ExecStart=//p' "$unit")"
setsid sh -c "exec $command" </dev/null >/dev/null 2>&1 &
"""


class Remote(Machine):
    """A machine that alice reaches from the laptop with `ssh HOST`."""

    def __init__(self, host, laptop, number):
        super().__init__(host)
        try:
            self._hide_code()
            self._connect(laptop, number)
        except BaseException:
            self.switch_off()
            raise

    def _hide_code(self):
        """Cover the checkout and its Python with empty folders, wherever on the real machine they are."""
        for folder in code_folders():
            if not folder.is_relative_to("/usr") and self.path(folder).exists():
                subprocess.run([*self.enter(), "mount", "--types=tmpfs", "none", folder], check=True)
        assert self.alice.run(SYSTEM_PYTHON, "-c", "import taskyard", status=1)
        assert not self.path(taskyard.__file__).exists()

    def _connect(self, laptop, number):
        self.address, self.cable = f"10.99.0.{number}", Cable(laptop, self, number)
        with open(self.path("/run/passwd"), "a") as passwd:
            passwd.write("sshd:x:61099:61099::/run/sshd:/usr/sbin/nologin\n")
        self.path("/run/sshd").mkdir(0o755)
        self.path("/run/sshd_config").write_text(_SSHD_CONFIG.format(address=self.address))
        self.alice.run("mkdir", "-m", "700", ".ssh")
        self.alice.write(".ssh/authorized_keys", (laptop.alice.dir / ".ssh/id_ed25519.pub").read_text())
        self.new_host_key()
        self.start_sshd()
        laptop.alice.run("tee", "-a", ".ssh/config", input=f"Host {self.host}\n  HostName {self.address}\n")
        laptop.alice.run("tee", "-a", ".ssh/known_hosts", input=f"{self.address} {self.host_key}")

    def new_host_key(self):
        """sshd reads it again for each connection."""
        self.path("/run/host_key").unlink(missing_ok=True)
        self.root.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/host_key")
        self.host_key = self.path("/run/host_key.pub").read_text()

    def allow_units(self):
        self.alice.write("bin/systemctl", _SYSTEMCTL, 0o755)
        self.alice.write("bin/loginctl", "#!/bin/sh\n", 0o755)

    def start_sshd(self):
        two_cpus = "taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        self.start("sshd", [*self.enter(), *two_cpus, "env", "-i", SSHD, "-D", "-e", "-f", "/run/sshd_config"])
        until(lambda: self.root.run("ss", "--no-header", "--listening", "--tcp").stdout, "sshd")

    def alices_processes(self):
        """Their command lines. Those of sshd are left out."""
        listed = self.root.run("ps", "-ww", "-o", "pid=,args=", "-u", "alice").stdout.splitlines()
        own = {process.pid for process in self.processes()}
        return [line for line in listed if int(line.split()[0]) in own and "sshd:" not in line]


class Lab:
    def __init__(self, *hosts):
        needs(os.path.exists(SSHD) and os.path.exists(SYSTEM_PYTHON), "openssh-server and python3")
        with ExitStack() as stack:
            self.laptop = stack.enter_context(closing(Machine("laptop")))
            self.alice = self.laptop.alice
            self.alice.run("mkdir", "-m", "700", ".ssh")
            self.alice.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ".ssh/id_ed25519")
            self.remotes = [stack.enter_context(closing(Remote(h, self.laptop, n))) for n, h in enumerate(hosts, 2)]
            self.alice.cli("server", "start", "--no-worker")
            self.client = taskyard.Client(f"unix:{self.alice.dir}/state/server.sock")
            self.client.config({"max_memory_percent": 100, "min_free_disk": "1M"})
            self.close = stack.pop_all().close

    def machines(self):
        return {each["name"]: each for each in json.loads(self.alice.cli("machines", "--json").stdout)}

    def wait_for(self, name, state):
        return until(lambda: (view := self.machines()[name])["state"] == state and view, f"{name} to be {state}")

    def give(self, folder: Path, name):
        """Copy a folder into alice's home on the laptop."""
        subprocess.run(["cp", "-r", folder, self.alice.dir / name], check=True)
        subprocess.run(["chown", "-R", f"{self.alice.uid}:{self.alice.uid}", self.alice.dir / name], check=True)
        return f"{self.alice.home}/{name}"
