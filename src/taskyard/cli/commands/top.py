"""The command `top`."""

import os
import sys
from typing import TYPE_CHECKING

import click

from taskyard.cli.commands.web import send_once
from taskyard.cli.options import json_option
from taskyard.cli.terminal import print_json, print_table, say
from taskyard.client import Client

if TYPE_CHECKING:
    from taskyard.web.calling import Api


@click.command()
@click.option("--once", is_flag=True, help="Print the tables and exit, as it does without a terminal.")
@click.option("--user", metavar="NAME", help="List only this user's running and waiting tasks.")
@json_option
def top(once: bool, user: str | None, as_json: bool) -> int:
    """Watch machines, GPUs and tasks live, in the terminal.

    It shows what each running task uses beside what it asked for, who holds each GPU, and why jobs wait. Tab goes to
    the next table, and the arrow keys select a row. Then l shows its output, w says why its job waits, c cancels it,
    and C cancels its whole job. z gives the table the whole screen, and q quits.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from taskyard.web.calling import Api

    client = Client()
    client.reach()
    threads = ThreadPoolExecutor()  # not the event loop's own, which it would wait for before it quits
    api = Api(lambda *request: asyncio.wrap_future(threads.submit(send_once, client.endpoint, *request)))
    is_interactive = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()
    if once or as_json or not is_interactive or os.environ.get("TERM") == "dumb":
        asyncio.run(_print_once(api, user, as_json))
        return 0
    from taskyard.cli.top.app import Top

    (app := Top(api, user)).run()
    return app.return_code or 0


async def _print_once(api: "Api", user: str | None, as_json: bool) -> None:
    """Print the summary, and the tables that have any rows."""
    from taskyard.cli.top import tables

    found = await tables.look(api, user)
    if as_json:
        print_json(found)
        return
    say(await tables.summary(api, found))
    for table in tables.tables(found):
        if table.rows:
            say()
            say(table.heading)
            print_table(table.heads, [row.cells for row in table.rows], shrink=table.shrink, spare=table.spare)
