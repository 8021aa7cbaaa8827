"""Check `server install` and `login --worker` under the guest's systemd, as accounts that are not root.

Alice runs the server, and Carol keeps a worker on it. Root has turned linger on for both. Bob has no linger.
"""

import json

_READY_WORKERS = "taskyard workers | grep -cw ready"


def add_accounts(machine):
    machine.run("root", "for name in alice bob carol; do useradd --create-home --shell /bin/sh $name || exit; done")
    machine.run("root", "loginctl enable-linger alice carol && sync")
    for account in ("alice", "bob"):
        said = machine.run(account, f"! loginctl enable-linger {account}", login=True)
        assert "Access denied" in said, said


def install_with_linger(machine):
    """It needs no login session, so it also works under `sudo -u`."""
    said = machine.run("alice", "taskyard server install --listen 127.0.0.1:7477")
    assert said.count("installed and started") == 2 and "linger" not in said, said
    _check_task_runs_in(machine, "alice", "taskyard-worker-guest.service")


def install_without_linger(machine):
    script = "taskyard server install --no-worker && systemctl --user is-enabled taskyard-server-guest"
    said = machine.run("bob", f"{script} && taskyard server status", login=True)
    for part in ("installed and started", "linger is off", "loginctl enable-linger bob", "enabled", "running (pid"):
        assert part in said, said


def log_in_with_worker(machine):
    """The second login follows a revoke, which leaves the unit failing."""
    _log_in_carol(machine, "carol")
    machine.run("alice", "taskyard token revoke carol")
    machine.until("root", "! grep -q $(stat -c :%i ~carol/.local/state/taskyard/guest/login-worker.lock) /proc/locks")
    _log_in_carol(machine, "carol-2")
    _check_task_runs_in(machine, "carol", "taskyard-login-worker-guest.service")


def _log_in_carol(machine, token):
    join = machine.run("alice", f"taskyard token create {token} --user carol")
    said = machine.run("carol", f"echo '{join}' | taskyard login --worker", login=True)
    assert "worker carol@guest offers" in said and "reboot" not in said, said


def _check_task_runs_in(machine, account, unit):
    said = machine.run(account, "taskyard run -- cat /proc/self/cgroup")
    assert unit in said, said


def wait_for_workers(machine):
    """Wait until systemd has brought back the server and both workers, with nobody logged in."""
    machine.until("alice", "taskyard server status")  # unlike other commands, this starts no server
    machine.until("alice", f"[ $({_READY_WORKERS}) = 2 ]")


def reboot(machine):
    """A task that the shutdown stops runs again, and a held job is kept."""
    waits_for_a_reboot = "if [ -e started ]; then echo again; else touch started; sleep infinity; fi"
    running = machine.run("carol", f"taskyard submit --shell '{waits_for_a_reboot}' 2>/dev/null")
    held = machine.run("alice", "taskyard submit --hold -- true 2>/dev/null")
    machine.until("carol", "[ -e started ]")
    machine.reboot()
    wait_for_workers(machine)
    said = machine.run("carol", f"taskyard wait {running} 2>/dev/null && taskyard logs {running} 2>/dev/null")
    assert said == "again", said
    assert json.loads(machine.run("alice", f"taskyard show {held} --json"))["state"] == "held"

    assert machine.run("bob", "taskyard server status || true") == "not running"
    machine.run("bob", "until taskyard server status; do sleep 1; done", login=True)


def log_out(machine):
    machine.run("carol", "taskyard logout", login=True)
    machine.until("alice", f"[ $({_READY_WORKERS}) = 1 ]")
    assert machine.run("carol", "find .config/systemd -name 'taskyard-*'") == ""


def check_logs(machine):
    logs = machine.run("root", "journalctl --boot --no-pager --output cat")
    assert "attached from guest" in logs, "the server's log was not found"
    assert "Traceback" not in logs, logs[logs.index("Traceback") :][:4000]
