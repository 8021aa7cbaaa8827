"""Test Taskyard in a virtual machine: systemd units, cgroups, power cuts and a reboot. Needs root on Debian."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.vm import image, protection, services
from tests.vm.machine import Machine
from tests.vm.power import PowerCuts


def run(machine, cuts, seed, only):
    power = PowerCuts(machine, seed)
    setup = [
        ("first boot", machine.boot),
        ("accounts that may not change linger", lambda: services.add_accounts(machine)),
        ("server install, with linger on", lambda: services.install_with_linger(machine)),
        ("server install, with linger off", lambda: services.install_without_linger(machine)),
        ("login --worker, also after a revoke", lambda: services.log_in_with_worker(machine)),
    ]
    protecting = [
        ("CPUs", lambda: protection.share_cpus(machine)),
        ("--mem", lambda: protection.limit_memory(machine)),
        ("a task that eats all memory", lambda: protection.run_out_of_memory(machine)),
        ("workers started by hand and as root", lambda: protection.start_other_workers(machine)),
        ("no traceback in the logs", lambda: services.check_logs(machine)),
    ]
    surviving = [
        *((f"power cut {number} of {cuts}", power.cut_and_audit) for number in range(1, cuts + 1)),
        ("reboot", lambda: services.reboot(machine)),
        ("logout", lambda: services.log_out(machine)),
        ("no traceback in the logs", lambda: services.check_logs(machine)),
        ("power cut of a server that never syncs", power.cut_without_syncing),
    ]
    rest = {"protection": protecting, "power": surviving}.get(only, protecting + surviving)
    for title, step in setup + rest:
        print(f"{title}: ", end="", flush=True)
        began = time.monotonic()
        summary = step()
        print(f"{summary or 'ok'} ({time.monotonic() - began:.0f} s)", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.vm", description=__doc__)
    parser.add_argument("--cuts", type=int, default=5, help="how many power cuts to survive (default: 5)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="decides when the cuts come")
    parser.add_argument("--only", choices=["protection", "power"], help="after the setup, run only this part")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("error: this test needs root, to build the guest's disk.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    began, system = time.monotonic(), image.system()
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=image.CACHE))
    print(f"Seed {arguments.seed}. If the test fails, the guest's disk and console log stay in {folder}.", flush=True)
    machine = Machine(system, image.install_code(folder), folder)
    try:
        run(machine, arguments.cuts, arguments.seed, arguments.only)
    finally:
        machine.cut_power()
    shutil.rmtree(folder)
    print(f"Passed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
