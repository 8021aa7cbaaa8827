"""The command `config` and its subcommands."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from taskyard.cli.commands.admin import config_notices
from taskyard.cli.commands.admin.completion import setting_keys
from taskyard.cli.items import itemfiles
from taskyard.cli.options import defers_to_subcommand, json_option
from taskyard.cli.terminal import notify, print_json, print_table, say
from taskyard.client import BadInput, Client, NotFound
from taskyard.model.configuration import settings
from taskyard.model.configuration.pool_settings import TABLE_FIELDS, lacking
from taskyard.model.configuration.settings import Value, setting_text
from taskyard.model.job_config import DEFAULT_QUEUE
from taskyard.model.text import plural, printable, quoted

_key = click.argument("key", shell_complete=setting_keys)


@click.group(invoke_without_command=True)
@json_option
def config(as_json: bool) -> None:
    """List or change the server's settings.

    With no subcommand, list them all. Changes are saved, and take effect at once.
    """
    if defers_to_subcommand(as_json):
        return
    values = Client().config()
    defaults = {key: settings.default_of(key, values) for key in values}
    if as_json:
        print_json(values)
        return
    overridden = {key: setting_text(defaults[key]) for key, value in values.items() if value != defaults[key]}
    rows = [[key, setting_text(value), overridden.get(key, "")] for key, value in values.items()]
    print_table(["KEY", "VALUE", "DEFAULT"], rows, shrink=["VALUE"])


@config.command()
@_key
@json_option
def get(key: str, as_json: bool) -> None:
    """Print one setting."""
    settings.check_key(key)
    values = Client().config()
    _check_exists(key, values)
    value = values.get(key, settings.default_of(key, values))
    if as_json:
        print_json(value)
    else:
        say(setting_text(value))


def _check_exists(key: str, values: Mapping[str, Value]) -> None:
    """Raise `NotFound` if the key belongs to a queue or pool that does not exist."""
    if key.startswith("queues.") and f"queues.{(name := key.split('.')[1])}.weight" not in values:
        raise NotFound(f"there is no queue named {quoted(name)}. `taskyard queues` lists them.")
    if key.startswith("pools.") and (name := key.split(".")[1]) not in settings.pool_names(values):
        raise NotFound(f"there is no pool named {quoted(name)}. `taskyard pools` lists them.")


@config.command("set", context_settings={"ignore_unknown_options": True})
@_key
@click.argument("value")
@json_option
def set_(key: str, value: str, as_json: bool) -> None:
    """Change one setting.

    If the key names a queue or pool that does not exist, that queue or pool is created.
    """
    _change_one(key, value, as_json)


@config.command()
@_key
@json_option
def unset(key: str, as_json: bool) -> None:
    """Reset one setting to its default.

    `unset queues.NAME` removes that queue, and moves its jobs to the default one. `unset pools.NAME` removes that
    pool, whose workers finish their tasks and stop.
    """
    settings.read_changes({key: None})
    _check_exists(key, Client().config())
    _change_one(key, None, as_json)


@config.command()
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@json_option
def apply(file: str, as_json: bool) -> None:
    """Change the settings that a TOML file lists.

    If any of them is wrong, none is changed.
    """
    import tomllib

    try:
        changes = dict(_flattened(tomllib.loads(itemfiles.read_text(file).decode())))
    except (ValueError, RecursionError) as error:
        if isinstance(error, BadInput):
            raise
        raise BadInput(
            f'{printable(file)} is not TOML in UTF-8: {error}.\nWrite lines like kill_grace = "30s".'
        ) from None
    if not changes:
        raise BadInput(f'{printable(file)} names no setting. Write lines like kill_grace = "30s".')
    with _changing(changes) as values:
        if as_json:
            print_json(values)
        else:
            notify(f"applied {plural(len(changes), 'setting')}")


@contextmanager
def _changing(changes: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
    """Apply the changes and yield all settings. After the caller has reported them, print any warnings."""
    settings.read_changes(changes)  # a mistake must not start a server
    client = Client()
    before = client.config()
    yield (after := client.config(changes))
    for notice in (
        *config_notices.of_new_names(before, after),
        *config_notices.of_unknown_names(client, changes, after),
    ):
        notify(notice)
    _warn_of_admin_rights(client, changes, after)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Value]]:
    """Turn nested TOML tables into pairs of a dotted key and its value."""
    for key, value in table.items():
        if isinstance(value, dict) and key == "labels" and prefix.count(".") == 2:
            yield prefix + key, [f"{name}={label}" for name, label in value.items()]
        elif isinstance(value, dict) and key in TABLE_FIELDS and prefix.count(".") == 2:
            yield prefix + key, json.dumps(value, default=str)
        elif value == {} and prefix == "queues.":
            yield f"{prefix}{key}.weight", 1
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(map(str, value)) if isinstance(value, list) else str(value)


def _change_one(key: str, value: Value, as_json: bool) -> None:
    with _changing({key: value}) as values:
        if as_json:
            print_json(values)
        else:
            _describe_change(key, values)


def _describe_change(key: str, values: Mapping[str, Value]) -> None:
    if key == f"queues.{DEFAULT_QUEUE}":
        notify("the default queue stays, with its default settings")
    elif key.startswith("queues.") and key.count(".") == 1:
        notify(f"removed queue {key.split('.')[1]}; its unfinished jobs are in the default one")
    elif settings.is_whole(key):
        notify(f"removed pool {key.split('.')[1]}; its workers finish their tasks and stop")
    else:
        notify(f"{key} is now {setting_text(values.get(key, settings.default_of(key, values)))}")
        for name, pool in settings.in_force(values).pools.items():
            if pool.missing and key.startswith(f"pools.{name}."):
                notify(lacking(name, pool))


def _warn_of_admin_rights(client: Client, changed: Collection[str], values: Mapping[str, Value]) -> None:
    """Warn if a changed pool gives other users' tasks the rights of an admin.

    The local and slurm providers start workers under the server's account, which can open the server's socket.
    """
    for name, pool in settings.in_force(values).pools.items():
        is_touched = any(f"pools.{name}.{key}" in changed for key in ("provider", "shared", "owner"))
        if is_touched and pool.provider in ("local", "slurm") and (pool.shared or pool.owner != client.identity().user):
            whose = "everyone's" if pool.shared else f"{pool.owner}'s"
            notify(
                f"pool {name} runs {whose} tasks under the server's account, so they can do all that an admin can.\n"
                "If that is too much trust, let each user run their own workers, or run a worker as root."
            )
