"""A task behaves as the same command does when its submitter runs it by hand.

Each probe runs twice from the same bash script: directly, and through `taskyard run`. The worker was started in
surroundings that differ from the submitter's in every way that it can undo.
"""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

import taskyard
from tests.rig import TASKYARD, Rig, needs, until
from tests.worker.scenes import after, last_attempt, output_of

# The last line starts the worker as `make` would: glibc's posix_spawn leaves signals 32 and 33 ignored.
ODD_STARTER = """
import os, resource, signal, sys
for number in (signal.SIGQUIT, signal.SIGUSR2, signal.SIGTTOU):
    signal.signal(number, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGWINCH])
os.dup2(os.open("/dev/zero", os.O_RDONLY), 900)
for limit, soft in ((resource.RLIMIT_NOFILE, 200), (resource.RLIMIT_STACK, 2 << 20), (resource.RLIMIT_FSIZE, 1 << 30)):
    resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
with open("/proc/self/oom_score_adj", "w") as file:
    file.write("700")
os.umask(0o707)
os.environ |= {"OF_THE_WORKER": "1", "TZ": "Asia/Tokyo"}
os.waitpid(os.posix_spawnp("ionice", ["ionice", "-c3", *sys.argv[1:]], os.environ), 0)
"""
STATE = """
cat /proc/self/limits /proc/self/oom_score_adj
grep -E '^(Umask|Uid|Gid|Groups|SigBlk|Cpus_allowed):' /proc/self/status
nice; ionice; chrt -p $$ | cut -d: -f2; ls /proc/self/fd
"""
OWN_VARIABLES = "^(TASKYARD_.*|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|HOSTNAME|HOST|SSH_.*|XDG_SESSION_ID|SHLVL)="
SUBMITTERS = {
    "plain": "",
    "niced": "renice -n 3 -p $$ > /dev/null; ionice -c2 -n6 -p $$; echo 300 > /proc/self/oom_score_adj; umask 027",
    "idle": "chrt --idle -p 0 $$",
    "soft limits": "ulimit -S -n 300 -s 4096 -c 1",
    "hard limits": "ulimit -n 40 -t 900 -v 8000000 -f 100000 -c 0",
}
PROBES = {
    "locale": ("unset LANG LC_ALL LC_CTYPE", ["sh", "-c", "printf 'caf\\303\\251' | wc -m; echo ${LC_CTYPE-unset}"]),
    "C locale": ("unset LC_ALL; export LC_CTYPE=C", ["printenv", "LC_CTYPE"]),
    "chosen locale": ("unset LC_ALL; export LC_CTYPE=C.UTF-8", ["printenv", "LC_CTYPE"]),
    "linked directory": ("mkdir -p real; ln -sfn real link; cd link", ["sh", "-c", "echo $PWD; pwd -P"]),
    "no #! line": ("echo 'echo {1..3} $0 $#; [[ a ]]' > plain; chmod +x plain", ["./plain", "a b"]),
    "not a program": (r"printf '\177ELF\0\0\0' > junk; chmod +x junk", ["./junk"]),
    "exported function": ('greet() { echo "hi $1"; return 3; }; export -f greet', ["greet", "$(id) x"]),
    "broken pipe": ("", ["bash", "-c", "yes | head -1; echo ${PIPESTATUS[0]}"]),
    "own name": ("", ["printenv", "_"]),
    "odd variables": ("export EMPTY= LINES2=$'a\\nb' EQUALS=a=b", ["printenv", "EMPTY", "LINES2", "EQUALS"]),
}


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    for program in ("bash", "ionice", "chrt", "renice"):
        needs(shutil.which(program), program)
    rig = Rig(tmp_path_factory.mktemp("odd"))
    try:
        rig.start(worker=False, max_memory_percent=100)
        rig.spawn("worker", "--cpus", 2, "--gpus", "none", prefix=[sys.executable, "-c", ODD_STARTER])
        until(rig.client.workers, "the worker")
        yield rig
    finally:
        rig.close()


def in_bash(rig, setup, command):
    script = f"{setup}\n{shlex.join(map(str, command))}\nexit"
    return subprocess.run(
        ["bash", "-c", script], env=rig.env, cwd=rig.dir, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def both_ways(rig, setup, command):
    return in_bash(rig, setup, command), in_bash(rig, setup, [*TASKYARD, "run", "--", *command])


@pytest.mark.parametrize("setup", SUBMITTERS.values(), ids=SUBMITTERS)
def test_a_task_has_its_submitters_limits_and_priorities(odd, setup):
    by_hand, as_task = both_ways(odd, setup, ["sh", "-c", STATE])
    assert (by_hand.returncode, by_hand.stderr) == (0, "")
    assert (as_task.stdout, as_task.stderr) == (by_hand.stdout, "")


@pytest.mark.parametrize(("setup", "command"), PROBES.values(), ids=PROBES)
def test_a_probe_gives_the_same_result(odd, setup, command):
    by_hand, as_task = both_ways(odd, setup, command)
    assert (as_task.stdout, as_task.returncode) == (by_hand.stdout, by_hand.returncode)


def test_a_task_has_its_submitters_environment(odd):
    listing = f"env -0 | grep -zvE '{OWN_VARIABLES}' | sort -z"
    by_hand, as_task = both_ways(odd, "export MINE=1", ["bash", "-c", listing])
    assert "MINE=1" in by_hand.stdout
    assert as_task.stdout == by_hand.stdout


@pytest.mark.parametrize("setup", ["", "ulimit -t 900"], ids=["spawned", "forked"])
def test_a_task_ignores_no_signal_at_all(odd, setup):
    done = in_bash(odd, setup, [*TASKYARD, "run", "--", "grep", "SigIgn", "/proc/self/status"])
    assert int(done.stdout.split()[1], 16) == 0


def test_a_keeper_that_served_a_niced_submitter_is_not_used_for_another(odd):
    base = os.nice(0)
    seen = [in_bash(odd, "", ["nice", "-n", n, *TASKYARD, "run", "--", "nice"]).stdout for n in (2, 0)]
    assert list(map(int, seen)) == [min(base + 2, 19), base]


def test_a_call_has_its_clients_limits_and_niceness(odd):
    code = """
import os, resource, taskyard
def state():
    return os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE), resource.getrlimit(resource.RLIMIT_CPU)
with taskyard.Executor() as pool:
    print(state(), pool.submit(state).result(), sep="\\n")
"""
    done = in_bash(odd, "ulimit -n 333 -t 900", ["nice", "-n", "2", sys.executable, "-c", code])
    own, in_call = done.stdout.splitlines()
    assert in_call == own


def test_the_directory_of_cwd_is_named_as_a_shell_would_name_it(shared):
    (shared.dir / "a/b").mkdir(parents=True)
    assert shared.cli("run", "--cwd", "./a/b/../", "--", "printenv", "PWD").stdout == f"{shared.dir}/a\n"


def test_what_a_worker_cannot_give_is_said_at_submission(server):
    needs(shutil.which("setpriv"), "setpriv")
    unprivileged = ["setpriv", "--bounding-set", "-sys_nice,-sys_resource"] if os.geteuid() == 0 else []
    server.add_worker("w", prefix=[*unprivileged, *after("ulimit -n 100; ulimit -e 0 2>&-")])
    assert "worker w" in (said := server.cli("submit", "--", "true").stderr)
    assert "a limit of 100 on nofile" in said
    assert in_bash(server, "ulimit -n 100", [*TASKYARD, "submit", "--", "true"]).stderr == ""

    needs(os.nice(0) < 19, "a nice value that can be raised")
    server.add_worker("slow", prefix=[*unprivileged, "nice", "-n", "19"])
    done = server.cli("run", "--on", "slow", "--", "nice")
    assert done.stdout == "19\n"
    assert "worker slow" in done.stderr and "a nice value of 19" in done.stderr and "nofile" not in done.stderr


def test_a_task_has_its_submitters_groups_or_the_submitter_is_told(server):
    needs(os.geteuid() == 0 and shutil.which("setpriv"), "root and setpriv")
    server.add_worker("w", prefix=["setpriv", "--groups", "71"])
    server.add_worker("fixed", prefix=["setpriv", "--groups", "71", "--bounding-set", "-setgid"])
    submitter = ["setpriv", "--regid", "72", "--groups", "73", *TASKYARD, "run", "--on"]
    given = in_bash(server, "", [*submitter, "w", "--", "id", "-G"])
    assert (given.stdout, given.stderr) == ("72 73\n", "")
    assert "the groups 0,71 (yours are 72,73)" in in_bash(server, "", [*submitter, "fixed", "--", "true"]).stderr


def test_a_submitter_is_told_that_the_automatic_worker_is_pinned_to_other_cores(rig):
    needs(len(cores := os.sched_getaffinity(0)) > 1, "two cores")
    assert rig.spawn("server", "start", prefix=["taskset", "-c", str(min(cores))]).wait() == 0
    assert "CPU affinity" in rig.cli("submit", "--", "true").stderr


def test_shell_commands_run_under_bash(shared):
    needs(shutil.which("bash"), "bash")
    (shared.dir / "fit").write_text("#!/bin/sh\nsleep 0.7; echo fitted >&2\n")
    (shared.dir / "fit").chmod(0o755)
    shared.cli("run", "--commands", "-", input="./fit &> log\n")
    assert shared.lines("log") == ["fitted"]
    (shared.dir / "settings").write_text("rate=5")
    command = [*TASKYARD, "run", "--shell", "source settings; twice {1..3} $rate"]
    assert in_bash(shared, 'twice() { echo "$@" "$@"; }; export -f twice', command).stdout == "1 2 3 5 1 2 3 5\n"
    assert output_of(shared, script="echo {a,b}") == b"a b\n"


def test_a_command_that_names_sh_gets_sh(shared):
    by_hand = subprocess.check_output(["/bin/sh", "-c", "readlink /proc/$$/exe; true"])
    assert output_of(shared, ["/bin/sh", "-c", "readlink /proc/$$/exe; true"]) == by_hand


@pytest.mark.parametrize(("status", "start"), [(0, "it left"), (3, "exit status 3; it left")])
def test_leftover_processes_that_were_killed_are_recorded(shared, status, start):
    job = shared.submit(shell=f"sleep 999 & until grep -q sleep /proc/$!/comm; do :; done; exit {status}")
    job.wait()
    attempt = last_attempt(job)
    assert (attempt.exit_code, attempt.detail) == (status, f"{start} 1 process running (sleep), which was killed")


def test_a_process_that_ends_just_after_its_task_is_no_leftover(shared):
    job = shared.submit(shell="(while kill -0 $$; do :; done 2>&-; echo late) &")
    assert (job.wait(), job.logs(), last_attempt(job).detail) == ("succeeded", b"late\n", "")


@pytest.mark.parametrize("way", ["exported", "--env", "Client"])
def test_a_task_with_a_home_of_its_own_leaves_the_outer_server_alone(shared, tmp_path, way):
    (tmp_path / "inner").mkdir()
    inner = Rig(tmp_path / "inner")
    try:
        victim = inner.start(worker=False).submit(["true"], hold=True)
        bystander, home = shared.submit(["true"], hold=True), inner.home.path
        cancel = [*TASKYARD, "cancel", "all"]
        in_python = f"import taskyard; taskyard.Client(home={home!r}).cancel('all')"
        arguments = {
            "exported": ["--", "env", f"TASKYARD_HOME={home}", *cancel],
            "--env": ["--env", f"TASKYARD_HOME={home}", "--", *cancel],
            "Client": ["--", sys.executable, "-c", in_python],
        }
        shared.cli("run", *arguments[way], status=None)
        assert (victim.state, bystander.state) == ("cancelled", "held")
    finally:
        inner.close()


def test_a_task_with_a_home_of_its_own_starts_a_server_there(shared, tmp_path):
    (tmp_path / "inner").mkdir()
    inner = Rig(tmp_path / "inner")
    try:
        script = f"export TASKYARD_HOME={inner.home.path}; taskyard submit --hold -- true && taskyard server stop"
        assert output_of(shared, shell=script).split()[0] == b"1"
        assert os.path.isdir(inner.home.store)
    finally:
        inner.close()


def test_a_task_that_names_the_same_home_in_another_way_still_acts_as_a_task(shared):
    (shared.dir / "link").symlink_to(shared.home.path)
    code = "import taskyard.system.home as home; print(home.acts_as_task(), home.configured_server().token != '')"
    assert output_of(shared, ["env", "TASKYARD_HOME=link/", sys.executable, "-c", code]) == b"True True\n"


def test_a_task_that_is_given_its_submitters_whole_environment_keeps_its_credential(shared, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", elsewhere := str(shared.dir / "submitter's home"))
    code = "import taskyard.system.home as home; print(home.acts_as_task())"
    assert output_of(shared, [sys.executable, "-c", code], env={"TASKYARD_HOME": elsewhere}) == b"True\n"


def test_a_job_is_submitted_where_proc_does_not_list_the_umask(shared, monkeypatch):
    """As under gVisor."""
    real_open = open

    def without_umask(path, *arguments, **keywords):
        if path == "/proc/self/status":
            (path := shared.dir / "status").write_bytes(b"Name:\tpython\nState:\tR (running)\nVmRSS:\t100 kB\n")
        return real_open(path, *arguments, **keywords)

    before = os.umask(0o027)
    try:
        with monkeypatch.context() as patch:
            patch.setattr("builtins.open", without_umask)
            job = taskyard.Client(home=shared.home.path).submit(shell="umask", cwd=shared.dir)
    finally:
        assert os.umask(before) == 0o027
    assert (job.wait(), job.logs()) == ("succeeded", b"0027\n")
