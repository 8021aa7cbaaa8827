"""The command `fetch`, the fetch with which `run` ends, and `show --diff`."""

import sys

import click

from taskyard.cli.options import json_option
from taskyard.cli.selecting import selects_jobs
from taskyard.cli.terminal import notify, print_json, say
from taskyard.client import Client, Job, JobFilter
from taskyard.model.text import from_bytes


@click.command()
@selects_jobs(one=True)
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(readable=False))
@click.option("--force", is_flag=True, help="Replace local files even if they are newer.")
@json_option
def fetch(id: JobFilter, folder: str | None, force: bool, as_json: bool) -> int:
    """Fetch the files that a job wrote on other machines.

    They keep their paths in the project, below DIR. That is by default the project's top folder if you are in the
    project, and otherwise the current directory. A local file that has changed since the submission is kept, the
    job's file is put beside it, and the exit status is 1. An older one is moved to DIR/.taskyard-replaced.
    """
    done = Client().fetch(id, folder, force=force)
    if as_json:
        print_json(done)
    elif done.written or done.unchanged or done.problems:
        notify(done.summary())
    else:
        notify(f"job {done.job} has sent no files back. Only workers without your files send any, as each task ends.")
    return 1 if done.renamed or done.problems else 0


def print_diff(id: str, *, as_json: bool) -> None:
    """Print a job's uncommitted changes. A terminal gets them without control characters."""
    patch = Client().diff(id)
    if as_json:
        print_json({"diff": from_bytes(patch)})
    elif not patch:
        notify(f"job {id} had no uncommitted changes")
    elif sys.stdout.isatty():
        for line in from_bytes(patch).removesuffix("\n").split("\n"):
            say(line.expandtabs())
    else:
        sys.stdout.buffer.write(patch)
        sys.stdout.buffer.flush()


def fetch_after_run(job: Job) -> bool:
    """Fetch a finished job's files into its project, and say so. Return whether all of them could be written."""
    done = job.client.fetch_into_project(job.id)
    notify(done.summary())
    return not done.problems
