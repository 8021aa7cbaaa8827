"""Build the guest's disks: a Debian system, which is cached, and the present code, which is installed anew."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path("/var/tmp/taskyard-vm")
CHECKOUT = Path(__file__).parents[2]

# There is no polkit, so logind refuses `enable-linger` to every account but root, as on many clusters.
GUEST_PACKAGES = (
    "systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,kmod,linux-image-cloud-amd64,python3,libeatmydata1"
)

# The kernel writes nothing back of its own accord, and ext4 does not flush a file that is renamed. So whatever a
# program has not synced is still in memory when the power is cut.
SETUP = """
set -eu
echo guest >/etc/hostname
echo '127.0.0.1 localhost guest' >/etc/hosts
: >/etc/resolv.conf
cat >/etc/fstab <<END
/dev/vda / ext4 noatime,noauto_da_alloc,commit=3600 0 0
/dev/vdb /usr/local ext4 ro 0 0
END
cat >/etc/sysctl.d/writeback.conf <<END
vm.dirty_writeback_centisecs = 0
vm.dirty_background_ratio = 50
vm.dirty_ratio = 60
END
cat >/etc/systemd/system/guest-agent.service <<END
[Unit]
After=systemd-user-sessions.service systemd-logind.service
[Service]
ExecStart=/usr/bin/python3 /usr/local/guest/agent.py
StandardOutput=journal+console
[Install]
WantedBy=multi-user.target
END
systemctl enable guest-agent.service
systemctl mask getty.target serial-getty@.service timers.target e2scrub_reap.service
systemd-machine-id-setup
"""


def system() -> Path:
    """Return a folder with `kernel`, `initrd` and `disk.img`. It is built once for each recipe and Debian release."""
    CACHE.mkdir(mode=0o755, exist_ok=True)
    if CACHE.lstat().st_uid != os.geteuid():
        sys.exit(f"error: {CACHE} belongs to another account. Remove it.")
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    folder = CACHE / hashlib.sha256(f"{release} {GUEST_PACKAGES} {SETUP}".encode()).hexdigest()[:16]
    if not folder.exists():
        print(f"Building the guest's system in {folder}, which takes a few minutes.", flush=True)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        _bootstrap(release, partial)
        partial.rename(folder)
    return folder


def _bootstrap(release: str, folder: Path) -> None:
    root, settings = folder / "root", folder / "apt.conf"
    fetching = [f"Acquire::{name}" for name in ("http", "https", "Check-Date", "Check-Valid-Until")]
    settings.write_text(_output("apt-config", "dump", "--no-empty", *fetching))  # such as this machine's proxy
    options = ["--variant=apt", f"--include={GUEST_PACKAGES}", f"--aptopt={settings}"]
    hook = '--customize-hook=chroot "$1" sh -c "$SETUP"'
    # The mounts that mmdebstrap makes stay in a namespace of its own, even if it is killed.
    command = ["nice", "unshare", "--mount", "mmdebstrap", *options, hook, release, root, *_debian_sources()]
    subprocess.run(command, env=os.environ | {"SETUP": SETUP}, check=True)
    settings.unlink()
    shutil.copy(root / "vmlinuz", folder / "kernel")
    shutil.copy(root / "initrd.img", folder / "initrd")
    _make_disk(root, folder / "disk.img", "2G")
    shutil.rmtree(root)


def _debian_sources() -> list[str]:
    """Return this machine's apt sources for Debian itself, without those of other publishers."""
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    line = "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"
    listed = _output("apt-get", "indextargets", "--format", line, "Created-By: Packages", "Origin: Debian")
    if not listed:
        sys.exit("error: apt has no source for Debian on this machine.")
    return sorted(set(listed.splitlines()))


def install_code(folder: Path) -> Path:
    """Return a disk for the guest's /usr/local, with this checkout installed for Debian's Python."""
    root, disk = folder / "code", folder / "code.img"
    pip = [sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "install", "-qq", "--ignore-installed"]
    quiet = ["--disable-pip-version-check", "--no-warn-script-location", "--root-user-action=ignore"]
    subprocess.run([*pip, *quiet, "--root", root, CHECKOUT], check=True)
    shutil.copytree(Path(__file__).with_name("guest"), root / "usr/local/guest")
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    _make_disk(root / "usr/local", disk, "400M")
    shutil.rmtree(root)
    return disk


def _make_disk(content: Path, disk: Path, size: str) -> None:
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", content, disk, size], stdout=subprocess.DEVNULL, check=True)


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
