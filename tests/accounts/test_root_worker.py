"""One root worker, and two real accounts that must not get at each other or at root."""

import os
import signal
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from tests.machines import LAB_GID, Machine
from tests.rig import TASKYARD, is_alive, kill, until
from tests.server.scripts import await_file

pytestmark = pytest.mark.slow
WORKERS_FOLDER = "/home/root/state/workers/w"


@pytest.fixture(scope="module")
def box():
    with closing(Machine("box")) as made:
        made.server = made.root.serve()
        made.root.client = made.server.client
        for login in (made.alice, made.bob):
            made.server.admit(login)
        join = made.server.token("box", "worker")
        made.worker = made.server.add_worker(made.root, "w", "--cpus", 4, "--gpus", "none", join=join)
        for login in (made.root, made.bob):
            login.write("secret", "top secret\n")
        yield made


def submit(login, shell, client=None, **options):
    options = {"cwd": login.home, "env": {"PATH": login.env["PATH"]}} | options
    return (client or login.client).submit(shell=shell, **options)


def output_of(login, shell, **options):
    job = submit(login, shell, **options)
    assert job.wait(60) == "succeeded", job.logs(stderr=True)
    return job.logs().decode()


def failure_of(job):
    assert job.wait(60) == "failed"
    return job.show().tasks[0].attempts[-1].detail


def agent_of(box):
    for child in psutil.Process(box.worker.pid).children():
        with suppress(psutil.NoSuchProcess):  # an idle keeper may retire
            if "taskyard.worker.agent" in child.cmdline():
                return child.pid
    raise AssertionError("the worker has no agent")


def test_exec_runs_as_the_tasks_account_and_holds_nothing_of_the_workers(box):
    job = submit(box.alice, "exec sleep 999")
    until(lambda: job.state == "running")
    said = box.alice.cli("exec", job, "--", "sh", "-c", "id -u; pwd; ls /proc/$$/fd").stdout
    job.cancel()
    assert said.split() == [str(box.alice.uid), box.alice.home, "0", "1", "2"]


def test_each_task_runs_as_its_owner_with_their_groups_and_home(box):
    for login, groups in ((box.alice, f" {LAB_GID}"), (box.bob, ""), (box.root, "")):
        said = output_of(login, "id -u; id -G; touch made; awk '/^[UG]id/ {print $2, $3, $4, $5}' /proc/self/status")
        all_ids = " ".join([str(login.uid)] * 4)
        assert said.splitlines() == [str(login.uid), f"{login.uid}{groups}", all_ids, all_ids]
        assert (login.dir / "made").stat().st_uid == login.uid
    assert output_of(box.bob, "echo $HOME $USER $LOGNAME") == "/home/bob bob bob\n"
    assert output_of(box.bob, "echo $HOME", env={"HOME": "/tmp"}) == "/tmp\n"


def test_a_keeper_is_reused_by_its_own_account_alone(box):
    turns = [(login.name, output_of(login, "echo $PPID")) for login in [box.alice, box.bob] * 3]
    assert len(set(turns)) == len({keeper for _, keeper in turns}) == 2


def test_a_user_without_an_account_is_told_so(box):
    carol = box.server.client_with(box.server.token("carol"))
    detail = failure_of(submit(box.root, "touch /tmp/ran", client=carol, cwd="/"))
    assert detail.startswith("there is no Unix account named 'carol'")
    assert not box.path("/tmp/ran").exists()


def test_only_what_an_admin_submits_runs_as_root(box):
    namesake = box.server.client_with(box.server.token("namesake", user="root"))
    assert "only what an admin submits runs as root" in failure_of(submit(box.root, "id -u", client=namesake))
    assert output_of(box.root, "taskyard run -- id -u") == "0\n"


def test_a_task_submits_as_its_owner(box):
    assert output_of(box.alice, "taskyard run -- id -un") == "alice\n"


@pytest.mark.parametrize("path", ["/home/bob/secret", "/home/bob/new", "/home/root/secret", "/etc/new", "to-secret"])
def test_output_goes_only_where_its_owner_may_write(box, path):
    output_of(box.alice, "ln -sf /home/bob/secret to-secret")
    assert "Permission denied" in failure_of(submit(box.alice, "echo mine", output=path))
    assert box.bob.lines("secret") == box.root.lines("secret") == ["top secret"]
    assert not box.path("/home/bob/new").exists() and not box.path("/etc/new").exists()


def test_an_output_file_and_its_folder_are_their_owners(box):
    output_of(box.alice, "echo mine", output="logs/out")
    assert box.alice.lines("logs/out") == ["mine"]
    assert {(box.alice.dir / name).stat().st_uid for name in ("logs", "logs/out")} == {box.alice.uid}


@pytest.mark.parametrize("cwd", ["/home/bob", "/home/bob/open", f"{WORKERS_FOLDER}/spool"])
def test_a_task_enters_only_a_directory_that_its_owner_may(box, cwd):
    output_of(box.bob, "mkdir -p -m 777 open")
    assert "Permission denied" in failure_of(submit(box.alice, "ls", cwd=cwd))


def test_a_task_reaches_neither_the_spool_nor_its_keeper(box):
    box.bob.write("stay", "")
    bobs = submit(box.bob, "echo $PPID; while [ -e stay ]; do sleep 0.05; done")
    keeper = int(until(bobs.logs))
    spooled = [f"{WORKERS_FOLDER}/spool/{path.name}" for path in box.path(f"{WORKERS_FOLDER}/spool").iterdir()]
    assert spooled
    closed = [
        *spooled,
        f"{WORKERS_FOLDER}/journal",
        f"/proc/{keeper}/environ",
        "/proc/$PPID/environ",
        "/proc/$PPID/mem",
    ]
    script = f"for path in {' '.join(closed)}; do cat $path; done 2>&1; ls /proc/$PPID/fd 2>&1; ls /proc/self/fd"
    said = output_of(box.alice, script).splitlines()
    assert [line.endswith("Permission denied") for line in said[:-4]] == [True] * (len(closed) + 1)
    assert said[-4:] == ["0", "1", "2", "3"]
    (box.bob.dir / "stay").unlink()
    assert bobs.wait(60) == "succeeded"


def test_stdin_a_terminal_and_a_stored_script_are_their_owners(box):
    said = box.alice.cli("run", "--shell", "cat /dev/stdin > /dev/stdout", input="through\n").stdout
    assert said == "through\n"
    ours, theirs = os.openpty()
    words = [*TASKYARD, "run", "--pty", "--shell", "stat -c %U $(tty) > tty-owner"]
    assert box.alice.spawn("pty", *words, stdin=theirs, stdout=theirs).wait(60) == 0
    os.close(ours), os.close(theirs)
    assert box.alice.lines("tty-owner") == ["alice"]
    script = box.alice.write("job.sh", "#!/bin/sh\nstat -c %U $0\n")
    assert box.alice.cli("run", "--script", script).stdout == "alice\n"


def test_a_task_that_stops_its_keeper_is_still_held_to_its_time_limit(box):
    assert submit(box.alice, "kill -STOP $PPID; sleep 999", time="1s").wait(60) == "timed-out"


def test_calls_and_contexts_run_as_their_owner_with_large_values_and_output(box):
    program = """
import os, taskyard

@taskyard.context()
def loaded():
    return os.getuid()

def call(context, large):
    print("hello")
    return os.getuid(), context, large * 2

with taskyard.Executor() as pool:
    for context in (os.getuid(), loaded()):
        *uids, large = pool.submit(call, context, b"x" * 100_000).result()
        print(*uids, len(large))
"""
    for login in (box.alice, box.bob):
        assert login.python(program) == f"hello\n{login.uid} {login.uid} 200000\n" * 2
        assert login.cli("logs", "last").stdout == "hello\n"


# What a call can do to the files and the socket that its runner shares with the root agent.
MISCHIEF = """
import os, socket, struct, sys, time, taskyard

def mischief(kind):
    locker = open("/proc/self/cmdline").read().split("\\0")[5]
    name = os.environ["TASKYARD_ATTEMPT_ID"].split(".", 1)[1]
    live, results = f"{locker}/spool/{name}.live1", f"{locker}/spool/{name}.results"
    print("before")
    if kind == "looks":
        around = f"{locker}/..", f"{locker}/../61002/spool", f"{locker}/blobs"
        reached = [path for path in around if os.access(path, os.R_OK)]
        return reached, [path for path in (locker, f"{locker}/blobs") if os.access(path, os.W_OK)]
    if kind in ("output", "results"):
        os.unlink(path := live if kind == "output" else results)
        os.symlink("/home/root/large-secret", path)
    if kind == "pipe":
        os.unlink(results)
        os.mkfifo(results)
    if kind == "folder":
        os.unlink(live)
        os.mkdir(live)
    time.sleep(0.3)
    os._exit(3)

with taskyard.Executor(echo=False) as pool:
    print(pool.submit(mischief, "looks").result())
    for kind in ("output", "results", "pipe", "folder"):
        print("status 3" in str(pool.submit(mischief, kind).exception()))
"""


def test_a_call_cannot_turn_the_root_agent_on_files_with_links_or_pipes(box):
    box.root.write("large-secret", "top secret\n" * 50_000)
    agent = agent_of(box)
    assert box.alice.python(MISCHIEF).splitlines() == ["([], [])", *["True"] * 4]
    logs = box.alice.cli("logs", "last").stdout
    assert "before" in logs and "secret" not in logs
    assert len(box.root.lines("large-secret")) == 50_000
    assert agent_of(box) == agent


def test_a_runner_cannot_take_the_place_of_another_accounts(box):
    """Bob's interpreter is slow to start, and meanwhile one of Alice's calls gives the name of his runner."""
    box.bob.write(
        "bin/slow",
        f'#!/bin/sh\necho $TASKYARD_ATTEMPT_ID > /tmp/name\n{await_file("go")}\nexec {sys.executable} "$@"\n',
        0o755,
    )
    source = """
import os, sys, taskyard
sys.executable = "/home/bob/bin/slow"
with taskyard.Executor() as pool:
    print(pool.submit(os.getuid).result())
"""
    bobs = box.bob.spawn("bob", sys.executable, "-c", source, stdout=subprocess.PIPE)
    name = until(lambda: box.path("/tmp/name").exists() and box.path("/tmp/name").read_text()).strip().split(".", 1)[1]
    program = f"""
import socket, taskyard

def pose():
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(open("/proc/self/cmdline").read().split("\\0")[5] + "/runners.sock")
        link.sendall(b"{name}\\n")
        return link.recv(100)

with taskyard.Executor() as pool:
    print(pool.submit(pose).result())
"""
    assert box.alice.python(program) == "b''\n"
    box.bob.write("go", "")
    assert bobs.communicate(timeout=60)[0] == b"%d\n" % box.bob.uid


def test_after_the_agents_death_an_accounts_tasks_are_accounted_for_with_their_output(box):
    job = submit(box.alice, f"echo $PPID; {await_file('end')}; echo last words", rerun="never")
    killed = submit(box.bob, "echo $$; sleep 999", rerun="never")
    keeper, bobs = int(until(job.logs)), int(until(killed.logs))
    os.kill(agent := agent_of(box), signal.SIGSTOP)
    box.alice.write("end", "")
    until(lambda: not psutil.Process(keeper).children(), "the task to end")
    kill(agent)
    assert (job.wait(60), killed.wait(60)) == ("succeeded", "lost")
    assert job.logs() == b"%d\nlast words\n" % keeper
    assert not is_alive(bobs)
    assert output_of(box.bob, "id -un") == "bob\n"


def test_without_shared_files_an_account_gets_none_of_roots_secrets(box):
    options = ["--no-shared-files", "--cpus", 1, "--gpus", "none"]
    worker = box.server.add_worker(box.root, "bare", *options, env={"CLOUD_KEY": "hush"})
    said = output_of(box.alice, "env", on=["bare"], cwd="/tmp")
    assert "HOME=/home/alice\n" in said and "hush" not in said
    assert "hush" in output_of(box.root, "env", on=["bare"])
    worker.terminate()
    worker.wait(60)
