"""The commands `exec` and `attach`, for working inside a running job."""

import os

import click

from taskyard.cli.commands.admin.completion import file_names
from taskyard.cli.selecting import IdBeforeCommand, selects_jobs
from taskyard.client import BadInput, Client, JobFilter, TaskyardError
from taskyard.model.errors import TooLarge
from taskyard.model.limits import MAX_EXEC_BYTES
from taskyard.model.states import UNFINISHED
from taskyard.model.units import format_size


@click.command(cls=IdBeforeCommand)
@selects_jobs(one=True)
@click.option("--pty", is_flag=True, help="Run interactively in this terminal, as for a shell.")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...", shell_complete=file_names)
def exec(id: JobFilter, pty: bool, command: tuple[str, ...]) -> int:
    """Run a command inside a running task.

    The command has the task's directory, environment, account and resources, and counts against its memory limit. It
    ends when the task does, or when this process does. The exit status is the command's.
    """
    import asyncio

    from taskyard.cli.foreground import interactive, visiting
    from taskyard.model.messages.guests import Exec

    words = list(map(os.fsencode, command))
    if sum(len(word) + 8 for word in words) > MAX_EXEC_BYTES:
        raise TooLarge(f"the command is past the limit of {format_size(MAX_EXEC_BYTES)}. Put the data in a file.")
    target = Exec(words, interactive.window(), os.environb.get(b"TERM", b"")) if pty else Exec(words)
    client = Client(revive=False)
    task = str(client.job(id))  # this also finds the server that leads
    return asyncio.run(visiting.visit(client.endpoint, task, target))


@click.command()
@selects_jobs(one=True)
def attach(id: JobFilter) -> int:
    """Return to an interactive job.

    The job must come from `submit --pty` or `run --pty --detachable`. To leave it running, press Enter and type ~d, or
    close the terminal. Another terminal that is attached to it is detached.
    """
    from taskyard.cli.foreground import interactive

    if not os.isatty(0):
        raise BadInput(f"attach needs a terminal, and the standard input is not one. `taskyard logs {id}` needs none.")
    job = Client(revive=False).job(id)
    view = job.show(tasks=0)
    if view.state not in UNFINISHED:
        raise TaskyardError(f"job {view.id} has ended as {view.state}. `taskyard logs {view.id}` shows its output.")
    if view.spec and not view.spec.detachable:
        raise BadInput(
            f"job {view.id} does not come from `submit --pty` or `run --pty --detachable`."
            f" Use `taskyard logs -f {view.id}`, or `taskyard exec --pty {view.id} -- bash`."
        )
    return interactive.attach(job)
