"""The `ls` command."""

import click

from taskyard.cli.job_table import print_jobs
from taskyard.cli.options import check_one_format, csv_option, json_option
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import notify, print_json
from taskyard.client import Client, JobFilter

_LS_HELP = {
    "name": "List every job with this name, which may have wildcards, as in 'train-*'.",
    "user": "List only this user's jobs.",
    "state": "List every job in this state, such as failed.",
    "queue": "List only the jobs in this queue.",
}


@click.command()
@selects_jobs(required=False, help=_LS_HELP)
@click.option("--all", "-a", "everything", is_flag=True, help="List every job that has not been pruned.")
@csv_option
@json_option
def ls(ids: JobFilter | None, everything: bool, as_csv: bool, as_json: bool) -> None:
    """List unfinished and recent jobs."""
    check_one_format(as_csv, as_json)
    jobs = Client().jobs(ids, all=everything, forecast=not as_csv)
    if as_json:
        print_json(jobs)
    elif as_csv:
        from taskyard.cli import csv_output

        csv_output.print_jobs(jobs)
    elif jobs:
        print_jobs(jobs)
    else:
        notify("no job matches" if ids else "there are no jobs yet; try `taskyard run -- echo hello`")
