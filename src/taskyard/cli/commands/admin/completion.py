"""Shell completion. It never starts a server."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from taskyard.client import Client, TaskyardError
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.states import State
from taskyard.model.text import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that sets up tab completion in a shell.

    \b
      bash, in ~/.bashrc:   eval "$(taskyard completion bash)"
      zsh, in ~/.zshrc:     eval "$(taskyard completion zsh)"
      fish, in config.fish: taskyard completion fish | source
    """
    from click.shell_completion import BashComplete, FishComplete, ZshComplete

    kind = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    click.echo(kind(ctx.find_root().command, {}, "taskyard", "_TASKYARD_COMPLETE").source())


def _from_server(prefix: str, fetch: Callable[[Client], Iterable[tuple[str, str]]]) -> "list[CompletionItem]":
    """Return the (value, description) pairs from `fetch` that start with `prefix`. Errors give no completions."""
    from click.shell_completion import CompletionItem

    try:
        found = list(fetch(Client(start=False)))
    except TaskyardError:
        return []
    return [CompletionItem(value, help=printable(about)) for value, about in found if value.startswith(prefix)]


def job_ids(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete the id of an unfinished or recent job."""
    return _from_server(
        prefix, lambda client: ((str(job.id), f"{job.name}, {job.state}") for job in client.jobs()[-200:])
    )


def job_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete the name of an unfinished or recent job."""
    return _from_server(prefix, lambda client: {printable(job.name): job.state for job in client.jobs()}.items())


def job_ids_or_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete a job's id or, once a letter has been typed, its name."""
    return (job_names if prefix[:1].isalpha() else job_ids)(ctx, parameter, prefix)


def user_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete the name of a user who has unfinished or recent jobs."""
    return _from_server(prefix, lambda client: {job.user: "" for job in client.jobs()}.items())


def state_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Complete a job's state."""
    return [state.value for state in State if state.startswith(prefix)]


def worker_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete a worker's name."""
    return _from_server(prefix, lambda client: ((worker.name, worker.state) for worker in client.workers()))


def token_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete a token's name."""
    return _from_server(prefix, lambda client: ((each.name, f"{each.user}, {each.role}") for each in client.tokens()))


def machine_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete the name of a machine or of a worker."""

    def names(client: Client) -> Iterable[tuple[str, str]]:
        workers = client.workers()
        return ({each.name: str(each.state) for each in workers} | {each.host: "machine" for each in workers}).items()

    return _from_server(prefix, names)


def gpu_ids(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete the last of a list of GPU ids, on the machine that the command names."""
    machine, before = ctx.params.get("machine"), prefix[: prefix.rfind(",") + 1]

    def ids(client: Client) -> Iterable[tuple[str, str]]:
        workers = (each for each in client.workers() if machine in (None, each.host, each.name))
        return {before + gpu.id: gpu.model for each in workers for gpu in each.gpus}.items()

    return _from_server(prefix, ids)


def booking_ids(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete a booking's id."""
    return _from_server(prefix, lambda client: ((str(each.id), each.machine) for each in client.bookings()))


def file_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Let the shell complete a file name."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(prefix, type="file")]


def queue_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> "list[CompletionItem]":
    """Complete a queue's name."""
    return _from_server(prefix, lambda client: ((queue.name, f"weight {queue.weight:g}") for queue in client.queues()))


def setting_keys(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Complete the key of a setting, without asking the server."""
    from taskyard.model.configuration.pool_settings import POOL_SETTINGS
    from taskyard.model.configuration.settings import QUEUE_SETTINGS, SETTINGS

    name = prefix.split(".")[1] if prefix.count(".") > 1 else DEFAULT_QUEUE
    if prefix.startswith("pools.") and prefix.count(".") > 1:
        return [key for field in POOL_SETTINGS if (key := f"pools.{name}.{field}").startswith(prefix)]
    return [key for key in (*SETTINGS, *(f"queues.{name}.{key}" for key in QUEUE_SETTINGS)) if key.startswith(prefix)]
