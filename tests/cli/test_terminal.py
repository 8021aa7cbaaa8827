"""What a person sees and does in a terminal of 80 columns."""

import itertools
import re

import click
import psutil
import pytest
from click.testing import CliRunner

from taskyard.cli.main import taskyard
from tests.rig import is_alive, until


def command_paths(command, path=()):
    yield path
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_paths(command.get_command(context, name), (*path, name))


@pytest.mark.parametrize("name", ["run", "submit"])
def test_the_help_for_a_new_job_lists_every_option_in_short_sections(name):
    command = taskyard.get_command(click.Context(taskyard), name)
    text = CliRunner().invoke(taskyard, [name, "--help"], terminal_width=78).output
    sections = [re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", part) for part in text.split("\n\n")]
    options = [max(each.opts, key=len) for each in command.params if isinstance(each, click.Option)]
    assert sorted(itertools.chain(*sections)) == sorted([*options, "--help"])
    assert max(map(len, sections)) <= 9


def test_every_help_fits_and_explains_each_option(rig, terminal):
    def help_of(path):
        return CliRunner().invoke(taskyard, [*path, "--help"], terminal_width=78).output.splitlines()

    def comparable(lines):
        """Click caches a command's help option, so its names here depend on which test used the command first."""
        return [line for line in lines if line and not line.endswith("Show this message and exit.")]

    assert comparable(terminal.run("taskyard run --help")) == comparable(help_of(["run"]))
    for path in command_paths(taskyard):
        lines = help_of(path)
        assert lines[0].startswith(f"Usage: {' '.join(['taskyard', *path])} ")
        assert max(map(len, lines)) <= 80, path
        assert not [line for line in lines if re.fullmatch(r"  -\S+( \S+)?", line.rstrip())]
    assert not [line for line in help_of([])[1:] if line.endswith("...")], "a command's summary is cut short"
    assert rig.server_pid is None


def test_the_bar_shows_progress_and_leaves_only_the_output(yard, terminal):
    (yard.dir / "tasks").write_text("echo one\nuntil test -e go; do sleep 0.05; done; echo two\n")
    terminal.begin("taskyard run --commands tasks")
    seen = terminal.read_until("██████████░░░░░░░░░░ 1/2")
    terminal.unread = seen.encode() + terminal.unread
    (yard.dir / "go").touch()
    assert terminal.finish() == ["one", "two"]


def test_wait_shows_the_bar_and_ctrl_c_leaves_the_job_alone(yard, terminal):
    job = yard.submit(["sleep", 999], array="1-4")
    terminal.begin("taskyard wait last")
    terminal.read_until("2 running")
    terminal.type("\x03")
    terminal.finish()
    assert (terminal.run("echo $?"), job.state) == (["130"], "running")


def test_ctrl_c_cancels_the_job_and_ends_the_loop_around_it(yard, terminal):
    terminal.begin("for n in 1 2; do taskyard run --shell 'echo up; sleep 999'; done")
    terminal.read_until("up\r\n")
    terminal.type("\x03")
    assert "taskyard: cancelled job 1" in terminal.finish()
    assert terminal.run("echo $?") == ["130"]
    assert [job.state for job in yard.client.jobs()] == ["cancelled"]


def test_the_job_goes_on_when_the_terminal_that_started_everything_closes(rig, terminal):
    terminal.begin("taskyard run --shell 'echo up; until test -e go; do sleep 0.05; done'")
    terminal.read_until("up\r\n")
    (run,) = psutil.Process(terminal.shell.pid).children()
    terminal.close()
    until(lambda: not is_alive(run.pid), "`run` to end with its terminal")
    (rig.dir / "go").touch()
    assert rig.client.job(1).wait() == "succeeded"


def test_a_job_that_can_never_fit_is_explained_between_words(yard, terminal):
    terminal.begin("taskyard run --cpus 64 -- true")
    lines = terminal.read_until("Ctrl-C cancels job 1").splitlines()
    assert "w has 2 CPUs" in " ".join(" ".join(lines).split())
    assert any("`taskyard update 1 --cpus 2`" in line for line in lines)
    assert max(map(len, lines[1:])) <= 80


def test_tables_fit_the_terminal_and_are_whole_in_a_pipe(yard, terminal):
    name, item = "a-long-name-" * 9, "/deep" * 30 + "/the-end.txt"
    yard.add_worker("v" * 60, "--cpus", 1, "--gpus", "none", "--label", f"k={name}")
    yard.submit(["false"], each=[item], name=name, on="v" * 60).wait()
    yard.submit(["true"], name="试" * 60, cpus=64)
    for command in ("ls", "workers", "config", "show 1", "why 2"):
        lines = terminal.run(f"taskyard {command}")
        table = lines[lines.index("") + 1 :] if command == "show 1" else lines
        assert len(table) > 1
        assert max(len(line) + line.count("试") for line in table) <= 80
    assert "the-end.txt" in terminal.run("taskyard show 1")[-1]
    assert name in terminal.run("taskyard ls | cat")[1]


def test_bash_completes_commands_options_files_and_names(yard, terminal):
    yard.submit(["true"], hold=True)
    (yard.dir / "items.txt").touch()
    terminal.run('eval "$(taskyard completion bash)"')
    for begun, completed in [
        ("subm", "submit"),
        ("server resta", "server restart"),
        ("run --keep", "run --keep-order"),
        ("run --each ite", "run --each items.txt"),
        ("run -- gzip ite", "run -- gzip items.txt"),
        ("ls --state timed", "ls --state timed-out"),
        ("config get kill", "config get kill_grace"),
        ("cancel ", "cancel 1"),
        ("cancel --name tr", "cancel --name true"),
        ("submit --after tr", "submit --after true"),
        ("resubmit 1 --gri", "resubmit 1 --grid"),
        ("forget ", "forget w"),
    ]:
        assert terminal.run(f"taskyard {begun}\t\x01echo ") == [f"taskyard {completed}"]


def test_completion_starts_no_server(rig, terminal):
    terminal.run('eval "$(taskyard completion bash)"')
    assert terminal.run("taskyard cancel \t\x01echo ") == ["taskyard cancel"]
    assert rig.server_pid is None
