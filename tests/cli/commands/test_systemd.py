"""Units of `server install` and `login --worker`, against stand-ins for systemd that run their real command lines."""

import shlex
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from taskyard.client.daemon import kept_worker
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.system.home import Home, lock_holder
from tests.rig import PATIENCE_SECONDS, Rig, is_alive, needs, until
from tests.server.scripts import GATED

# By way of sh: a #! line cannot hold a path with spaces, and the search would then go on to the real systemctl.
SYSTEMCTL = f"""#!/bin/sh
'''exec' {shlex.quote(sys.executable)} "$0" "$@"
'''
import os, pathlib, shlex, subprocess, sys
print("systemctl", *sys.argv[1:], file=open(os.environ["CALLS"], "a"))
for name in sys.argv[3:] if sys.argv[2] == "start" else []:
    text = pathlib.Path(os.environ["XDG_CONFIG_HOME"], "systemd/user", name).read_text().replace("%%", "%")
    unit = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)
    env = os.environ | dict([shlex.split(unit["Environment"])[0].split("=", 1)])
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    subprocess.Popen(shlex.split(unit["ExecStart"].replace("$$", "$")), env=env, start_new_session=True, **quiet)
"""
LOGINCTL = '#!/bin/sh\necho loginctl "$@" >> "$CALLS"\n'
REFUSAL = "#!/bin/sh\necho 'Access denied' >&2; exit 1\n"
LOCKED_LOGINCTL = """#!/bin/sh
[ "$1" = show-user ] && echo Linger={linger} && exit
echo 'Could not enable linger: Access denied' >&2; exit 1
"""


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path, home=tmp_path / "a home, 100%")) as made:
        made.env |= {"PATH": f"{made.dir}:{made.env['PATH']}", "CALLS": str(made.dir / "calls")}
        provide(made, systemctl=SYSTEMCTL, loginctl=LOGINCTL)
        yield made


def provide(rig, **programs):
    for name, text in programs.items():
        (rig.dir / name).write_text(text)
        (rig.dir / name).chmod(0o755)


def units(rig):
    return sorted(rig.dir.parent.glob("config/systemd/user/*.service"))


def test_install_hands_a_running_server_over_to_two_units(rig):
    rig.cli("submit", "--hold", "--", "true")
    before = rig.server_pid
    rig.cli("server", "install")
    server, worker = (unit.name for unit in units(rig))
    calls = rig.lines("calls")
    assert f"systemctl --user enable {server} {worker}" in calls
    assert any(call.startswith("loginctl enable-linger") for call in calls)
    assert rig.server_pid != before
    assert rig.client.job(1).release().changed == 1
    rig.cli("wait", 1)
    rig.cli("server", "stop")
    rig.cli("ls")
    assert rig.lines("calls").count(f"systemctl --user start {server} {worker}") == 2


def test_systemd_accepts_the_units(rig):
    needs(shutil.which("systemd-analyze"), "systemd")
    rig.cli("server", "install")
    assert len(units(rig)) == 2
    done = subprocess.run(["systemd-analyze", "verify", *units(rig)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "taskyard" not in done.stderr


def test_the_workers_unit_comes_and_goes_with_the_option(rig):
    rig.cli("server", "install", "--no-worker")
    assert len(units(rig)) == 1
    rig.cli("server", "restart", "--worker")
    _, worker = units(rig)
    assert len(rig.client.workers()) == 1
    rig.cli("server", "restart", "--no-worker")
    assert f"systemctl --user disable {worker.name}" in rig.lines("calls")
    assert len(units(rig)) == 1
    until(lambda: lock_holder(rig.home.automatic_worker_lock) is None, "the worker to exit")


@pytest.mark.slow
def test_the_workers_unit_comes_back_when_the_last_pool_is_removed(rig):
    rig.cli("server", "install")
    _, unit = units(rig)
    rig.client.config({"pools.p.provider": "local"})
    until(lambda: not rig.client.workers(), "the worker to leave")
    rig.client.config({"pools.p": None})
    until(rig.client.workers, "the worker to come back")
    assert rig.lines("calls")[-1] == f"systemctl --user start {unit.name}"


def test_a_refusal_leaves_the_server_running(rig):
    rig.start(worker=False)
    before = rig.server_pid
    provide(rig, systemctl=REFUSAL)
    complaint = rig.cli("server", "install", status=1).stderr
    assert "Access denied" in complaint
    assert "server start" in complaint
    assert rig.server_pid == before


@pytest.mark.parametrize("linger", ["yes", "no"])
def test_install_needs_no_right_to_change_linger(rig, linger):
    provide(rig, loginctl=LOCKED_LOGINCTL.format(linger=linger))
    said = rig.cli("server", "install", "--no-worker").stderr
    (unit,) = units(rig)
    assert f"systemctl --user enable {unit.name}" in rig.lines("calls")
    assert rig.server_pid
    for part in ("linger is off", "loginctl enable-linger", "Access denied", "administrator"):
        assert (part in said) == (linger == "no")


def test_install_names_a_folder_that_it_cannot_write_to(rig):
    (rig.dir / "file").touch()
    complaint = rig.cli("server", "install", status=1, env={"XDG_CONFIG_HOME": str(rig.dir / "file")}).stderr
    assert f"cannot write {rig.dir}/file/systemd/user/" in complaint


def test_install_does_not_disturb_running_tasks(rig):
    rig.start(max_memory_percent=100)
    job = rig.submit(shell="echo up; sleep 999")
    until(job.logs)
    assert "server stop --drain" in rig.cli("server", "install", status=1).stderr
    assert (job.state, units(rig)) == ("running", [])


@pytest.fixture
def alice(site):
    """Not logged in yet, with her login in the config folder and her state in the default home."""
    made = site.machine("a 100% $user")
    made.join = site.token("alice")
    del made.env["TASKYARD_HOME"]
    made.env |= {"PATH": f"{made.dir}:{made.env['PATH']}", "CALLS": str(made.dir / "calls")}
    made.env["XDG_CONFIG_HOME"] = str(made.dir.parent / "config")
    provide(made, systemctl=SYSTEMCTL, loginctl=LOGINCTL)
    made.home = Home()  # by which the rig knows the processes that it has to end
    return made


def test_login_keeps_a_worker_by_a_unit_until_logout(site, alice):
    assert "reboot" not in alice.cli("login", "--worker", alice.join).stderr
    (unit,) = units(alice)
    assert f"systemctl --user enable {unit.name}" in alice.lines("calls")
    assert any(call.startswith("loginctl enable-linger") for call in alice.lines("calls"))
    assert alice.join not in unit.read_text()
    needs(shutil.which("systemd-analyze"), "systemd")
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verdict.returncode, "taskyard" in verdict.stderr) == (0, False)

    (first,) = site.client.workers()
    alice.cli("login", "--worker", alice.join)
    assert [(worker.user, worker.pid) for worker in site.client.workers()] == [("alice", first.pid)]

    job = site.client.job(int(alice.cli("submit", "--shell", GATED).stdout))
    until(lambda: job.state == "running")
    assert "once its tasks have" in alice.cli("logout").stderr
    assert units(alice) == []
    (alice.dir / "go").touch()
    assert job.wait(60) == "succeeded"
    until(lambda: not is_alive(first.pid), "the worker to end")


def test_without_lingering_login_keeps_a_worker_in_the_background_and_says_so(site, alice):
    provide(alice, loginctl=REFUSAL)
    said = alice.cli("login", "--worker", alice.join).stderr
    assert "will not come back after a reboot" in said and "Access denied" in said
    assert units(alice) == []
    alice.cli("login", site.token("alice-2", user="bob"))
    assert [worker.user for worker in site.client.workers()] == ["bob"]


def test_login_keeps_a_worker_by_a_unit_where_an_administrator_turned_linger_on(site, alice):
    provide(alice, loginctl=LOCKED_LOGINCTL.format(linger="yes"))
    assert "reboot" not in alice.cli("login", "--worker", alice.join).stderr
    assert len(units(alice)) == 1


@pytest.mark.parametrize("revoked", [True, False])
def test_login_with_a_worker_uses_a_new_string_from_a_pipe(site, alice, revoked):
    alice.cli("login", "--worker", alice.join)
    if revoked:
        site.client.revoke_token("alice")
        assert "token" in alice.cli("login", "--worker", status=1).stderr
    assert "as bob" in alice.cli("login", "--worker", input=site.token("bob") + "\n").stderr
    assert [worker.user for worker in site.client.workers() if worker.state == "ready"] == ["bob"]


def test_login_with_a_worker_refuses_other_text_from_a_pipe(site, alice):
    alice.cli("login", alice.join)
    assert "< /dev/null" in alice.cli("login", "--worker", input=alice.join[:-5], status=2).stderr
    assert "as alice" in alice.cli("login", "--worker", input="").stderr


@pytest.mark.slow
def test_login_with_a_worker_waits_on_a_silent_pipe_only_if_the_saved_login_is_refused(site, alice):
    alice.cli("login", alice.join)
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    login = alice.spawn("login", "--worker", **pipes)
    assert login.wait(PATIENCE_SECONDS) == 0
    assert "your saved login is used" in login.stderr.read()

    site.client.revoke_token("alice")
    login = alice.spawn("login", "--worker", **pipes)
    assert "a new join string is needed" in login.stderr.readline()
    assert "as bob" in login.communicate(site.token("bob"), PATIENCE_SECONDS)[1]
    assert login.returncode == 0


def test_the_worker_follows_a_login_to_the_new_address_of_its_server(site, alice):
    alice.cli("login", "--worker", alice.join)
    site.rig.cli("server", "restart", "--listen", "127.0.0.2:0")
    (before,), (after,) = (parse_endpoint(join).addresses for join in (alice.join, site.token("other")))
    alice.cli("login", alice.join.replace(before, after))
    assert [worker.state for worker in site.client.workers()] == ["ready"]


def test_an_idle_worker_that_is_slow_to_exit_is_not_taken_for_a_busy_one(alice, monkeypatch):
    provide(alice, loginctl=REFUSAL)
    alice.cli("login", "--worker", alice.join)
    monkeypatch.setattr(kept_worker, "_EXIT_SECONDS", 0)
    assert lock_holder(alice.home.kept_worker_lock)
    assert kept_worker.dismiss(alice.home) is None
