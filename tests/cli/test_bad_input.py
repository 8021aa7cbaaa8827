"""Bad input gets a line or two with the cause and the remedy, and changes nothing."""

import os
import shlex

import pytest

FILES = {
    "empty": "\n \n",
    "lines": "a\nb\n",
    "long": "x" * 70_000,
    "t.csv": "lr,seed\n1,2\n",
    "broken.toml": "kill_grace = 30s\n",
    "half.toml": 'kill_grace = "3s"\nlost_after = 5\n',
}

# The command line, the cause, and the remedy.
REFUSED = [
    ("sumbit -- true", "no command 'sumbit'", "Did you mean submit?"),
    ("submit --cpu 2 -- true", "--cpu'", "--cpus"),
    ("submit", "exactly one thing to run", "--shell"),
    ("submit --shell echo hi", "'hi' follows it", "in quotes"),
    ("kill 1", "no command 'kill'", "Did you mean cancel?"),
    ("submit --each lines --each empty -- true", "--each is given more than once", "a job for each"),
    ("submit --after-each 1 --after-each 2 -- true", "--after-each is given more than once", "Give it once"),
    ("submit --table t.csv --output {lr}.log -- echo {lr}", "--output: '{lr}'", "{index}"),
    ("submit --output /dev/stdout -- true", "would be the worker's", "Give a file"),
    ("submit --output /dev/fd/63 -- true", "would be the worker's", "Give a file"),
    ("submit --cwd /proc --output self/fd/2 -- true", "would be the worker's", "Give a file"),
    ("submit -- ''", "command is empty", "Name a program"),
    ("submit --mem 4 -- true", "--mem: '4' has no unit", "4G"),
    ("submit --mem 0G -- true", "--mem", "more than zero"),
    ("submit --time 1:30 -- true", "--time: '1:30'", "01:30:00"),
    ("submit --cpus two -- true", "error: --cpus: 'two' is not a valid number", "--help"),
    ("web --port 65536", "error: --port: 65536 is out of range", "from 0 to 65535"),
    ("server strat", "there is no command 'strat'", "server --help"),
    ("submit --cpus nan -- true", "--cpus", "from 0.001"),
    ("submit --gpus 1.5 -- true", "--gpus", "whole number"),
    ("submit --priority urgent -- true", "'urgent'", "low, normal, high"),
    ("submit --retries -1 -- true", "--retries", "from 0"),
    ("submit --max-running 0 -- true", "--max-running", "from 1"),
    ("submit --rerun maybe -- true", "'maybe'", "if-dead"),
    ("submit --array 5-1 -- true", "--array: '5-1'", "lower number first"),
    ("submit --array 1-9%2 -- true", "--array", "--max-running"),
    ("submit --array 1-99999999999 -- true", "limit of 10,000,000", "several jobs"),
    ("submit --array 1-2 --each lines -- true", "--each", "only one"),
    ("submit --each missing -- true", "missing: No such file", "Check the path"),
    ("submit --each . -- true", "Is a directory", "Check the path"),
    ("submit --each empty -- true", "empty is empty", "one task on each line"),
    ("submit --each - -- true", "standard input is empty", "one task on each line"),
    ("submit --each long -- true", "line 1, is past the limit of 64K", "file name"),
    ("submit --commands empty", "empty is empty", "one task on each line"),
    ("submit --table t.csv -- echo {rate}", "no column 'rate'", "lr, seed"),
    ("submit --each lines --shell 'echo $(({}))'", "not an integer", "move the placeholder"),
    ("submit --null -- true", "--null", "--each"),
    ("submit --placeholder @ -- echo @", "--placeholder", "--each"),
    ("submit --after '' -- true", "--after: ''", "like 12"),
    ("submit --after-each '' -- true", "--after-each: ''", "like 12"),
    ("submit --env A -- true", "--env: 'A'", "NAME=VALUE"),
    ("submit --env CUDA_VISIBLE_DEVICES=0 -- true", "CUDA_VISIBLE_DEVICES", "--gpus"),
    ("submit --unset-env A=1 -- true", "--unset-env", "name alone"),
    ("submit --label a=1 --label a=2 -- true", "two different values", "Keep one"),
    ("submit --resource gpus=1 -- true", "not a named resource", "--gpus"),
    ("submit --on a --avoid a -- true", "could never run", "Drop one"),
    ("submit --cwd '' -- true", "--cwd is empty", "Give a directory"),
    ("run --name '' -- true", "--name", "1 to 256"),
    ("ls --state done", "'done'", "succeeded"),
    ("show twelve", "'twelve' names no job", "12.3"),
    ("show '\x1b[2J'", "'\\x1b[2J'", "12.3"),
    ("show 1 --tasks some", "--tasks", "or all"),
    ("logs 1 --tail -1", "--tail", "whole number"),
    ("logs 1 -f --failed", "--failed", "Drop --follow"),
    ("wait 1 --timeout 5", "--timeout: '5' has no unit", "90s"),
    ("cancel", "nothing to cancel was named", "--waiting"),
    ("cancel 9-3", "'9-3'", "12-20"),
    ("signal 1 BOOM", "'BOOM' is not a signal", "USR1"),
    ("retry 1 --mem 4", "--mem", "4G"),
    ("update 1", "nothing to change", "--priority"),
    ("update 1 --time soon", "--time", "30m"),
    ("prune", "nothing to prune was named", "--older-than 30d"),
    ("prune --older-than 30", "--older-than: '30' has no unit", "30m"),
    ("drain a/b", "cannot name a machine or worker", "letters"),
    ("worker --gpus two", "--gpus", "0,1"),
    ("worker --mem 4", "--mem", "4G"),
    ("config get kill_grase", "no setting", "kill_grace"),
    ("config set max_memory_percent 101", "max_memory_percent", "1 to 100"),
    ("config apply broken.toml", "line 1", 'kill_grace = "30s"'),
    ("config apply half.toml", "lost_after: '5' has no unit", "90s"),
    ("config apply empty", "names no setting", "Write lines"),
    ("server stop --drain --kill", "--drain", "only one"),
]


def assert_refusal(done, cause, remedy):
    assert done.stdout == ""
    assert done.stderr.startswith("error: ")
    assert len(done.stderr.splitlines()) <= 2
    assert cause in done.stderr
    assert remedy in done.stderr


@pytest.mark.parametrize(("line", "cause", "remedy"), REFUSED, ids=[ascii(row[0]) for row in REFUSED])
def test_a_mistake_is_refused_before_anything_is_started(rig, line, cause, remedy):
    for name, text in FILES.items():
        (rig.dir / name).write_text(text)
    assert_refusal(rig.cli(*shlex.split(line), status=2), cause, remedy)
    assert not os.path.exists(rig.home.path)


def test_what_only_the_server_can_refuse_changes_nothing(rig):
    rig.start(worker=False)
    rig.cli("submit", "--key", "k", "--array", "1-2", "--", "true")
    before = rig.json("show", 1)
    for line, status, cause, remedy in [
        ("submit --after 7 -- true", 2, "no job 7", "ls --all"),
        ("submit --key k -- false", 2, "belongs to job 1", "another key"),
        ("why 1.1,1.2", 2, "exactly one job", "12.3"),
        ("show 1.5", 1, "no task 5", "1-2"),
        ("cancel 1 7", 1, "no job 7", "ls --all"),
        ("signal 1 USR1", 1, "no task of 1 is running", "show 1"),
        ("drain nobody", 1, "no machine or worker named 'nobody'", "taskyard workers"),
    ]:
        assert_refusal(rig.cli(*shlex.split(line), status=status), cause, remedy)
    assert rig.json("show", "last") == before


@pytest.mark.parametrize(
    ("env", "status", "cause", "remedy"),
    [
        ({"TASKYARD_SERVER": "nonsense"}, 2, "not a server address", "unix:/PATH"),
        ({"TASKYARD_SERVER": "unix:{}/absent.sock"}, 1, "no server answers", "TASKYARD_SERVER"),
        ({"TASKYARD_HOME": "{}/file"}, 2, "cannot use", "TASKYARD_HOME"),
    ],
)
def test_a_wrong_variable_starts_no_server(rig, env, status, cause, remedy):
    (rig.dir / "file").touch()
    env = {name: value.format(rig.dir) for name, value in env.items()}
    assert_refusal(rig.cli("ls", env=env, status=status), cause, remedy)
    assert rig.server_pid is None
