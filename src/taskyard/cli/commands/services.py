"""The commands `service` and `forward`."""

import re
from functools import partial
from typing import Any

import click

from taskyard.cli.commands import submitting
from taskyard.cli.commands.web import loopback_listener
from taskyard.cli.options import LISTED, NUMBER, Bounded, NeedsSeparator, Option, Sectioned, json_option
from taskyard.cli.terminal import notify, print_json, print_table
from taskyard.client import Client
from taskyard.client.requests.services import service_spec
from taskyard.model.command.service import NOT_FOR_SERVICES
from taskyard.model.errors import BadInput, Forbidden, TaskyardError
from taskyard.model.messages import tunnels
from taskyard.model.reporting.services import ServiceView, replicas_text
from taskyard.model.states import UNFINISHED
from taskyard.model.text import printable, quoted

_STOP_SECONDS = 30.0
_ABOUT_ITEMS = ("null", "encoding", "unchecked_table", "placeholder")
_SUBMITS = submitting.shared_options()
# The options of `submit` that a service does not take.
_LEFT_OUT = [each.name for each in _SUBMITS if each.name in (*NOT_FOR_SERVICES, *_ABOUT_ITEMS, "name")]


def _start_options() -> list[click.Parameter]:
    """Return the options of `service start`: its own, and those of `submit` that apply."""
    own = partial(Option, "The service")
    return [
        click.Argument(["name"]),
        own("--replicas N", "How many copies to run; 1 by default. A range such as 0-4 scales with the load."),
        own("--per-replica N", "With a range: run one replica for N requests in flight; 2 by default.", type=NUMBER),
        own("--keep DURATION", "With a range: keep a replica this long after it was needed; 5m by default."),
        own("--health PATH", "A replica is ready while GET PATH succeeds, and not as soon as its port is open."),
        own(
            "--balance HOW",
            "How requests are shared among replicas: least-load (the default) or round-robin.",
            type=click.Choice(["least-load", "round-robin"]),
        ),
        own("--users NAMES", "Let these users send it requests, or all. Repeatable.", **LISTED),
        own("--resend", "If a replica dies, send even its POST requests to another.", is_flag=True),
        own("--wait", "Return only when it is ready. If its first replica fails, stop it and exit 1.", is_flag=True),
        *(each for each in _SUBMITS if each.name not in _LEFT_OUT),
    ]


class _Start(Sectioned, NeedsSeparator):
    """The command `service start`."""


@click.group()
def service() -> None:
    """Keep servers running, such as Jupyter or a model."""


@service.command(cls=_Start, params=_start_options())
@json_option
def start(as_json: bool, dry_run: bool, wait: bool, **options: Any) -> int:
    """Keep a command running under a name, and print its job's id.

    The command must listen on 127.0.0.1, at the port that it gets as $PORT and {port}. It is started again when it
    ends. If you have a service of this name, the new one takes over once it is ready, and no request is dropped.

    \b
      taskyard service start board -- tensorboard --logdir runs --port {port}
      taskyard forward board
    """
    options["service"] = service_spec(options)
    spec = submitting.spec_of(dict.fromkeys(_LEFT_OUT) | options)
    if dry_run:
        return submitting.print_commands(spec, as_json)
    job = submitting.submit_spec(spec)
    submitting.print_id(job, as_json)
    if wait:
        job.client.wait_for_service(options["name"], job.id)
    return 0


@service.command()
@json_option
def ls(as_json: bool) -> None:
    """List the services, with their replicas and addresses."""
    found = Client().services()
    if as_json:
        print_json(found)
    elif found:
        heads = ["NAME", "USER", "JOB", "STATE", "READY", "REQUESTS", "WORKERS", "ADDRESS"]
        print_table(heads, list(map(_row, found)), shrink=["WORKERS"])
        for each in found:
            if each.problem:
                notify(f"{each.name}: {printable(each.problem)}")
    else:
        notify("there is no service")


def _row(view: ServiceView) -> list[object]:
    workers = ",".join(sorted({replica.worker for replica in view.replicas}))
    return [view.name, view.user, view.id, view.state, replicas_text(view), view.in_flight, workers, view.url or ""]


@service.command()
@click.argument("name")
def stop(name: str) -> None:
    """Stop a service, and wait for its replicas to exit.

    An admin stops another user's service as OWNER/NAME.
    """
    client = Client(revive=False)
    jobs = client.stop_service(name)
    if client.wait(jobs, _STOP_SECONDS).finished:
        notify(f"stopped {name}")
    else:
        notify(f"stopped {name}, but some replicas have yet to exit; see `taskyard show {jobs[-1]}`")


@click.command()
@click.argument("target", metavar="NAME|ID")
@click.option("--remote-port", type=Bounded(65535), metavar="N", help="With a job's ID: the port that its task opened.")
@click.option(
    "--port", type=Bounded(65535), default=0, metavar="N", help="The local port to use; any free one by default."
)
def forward(target: str, remote_port: int | None, port: int) -> None:
    """Reach a service or a job's port from here, until Ctrl-C.

    This prints an address on 127.0.0.1, and carries your account's connections from there to the service NAME, or to
    --remote-port on the worker of task ID. Another user's service is OWNER/NAME. Workers need no open port.
    """
    is_job = re.fullmatch(r"([0-9]+|last)(\.[0-9]+)?", target) is not None
    if is_job and not remote_port:
        raise BadInput(f"{target} is a job's id. Add --remote-port N, or give a service's name.")
    if remote_port is not None and not is_job:
        raise BadInput(f"--remote-port is for a job, and {quoted(target)} is no id such as 12 or 12.3. Drop it.")
    with loopback_listener(port) as listener:
        client = Client()
        request = _to_task(client, target, remote_port) if remote_port else _to_service(client, target)
        click.echo(f"http://127.0.0.1:{listener.getsockname()[1]}")
        notify("that address is for your account only; Ctrl-C ends this")
        client.forward(listener, request, notify)


def _to_service(client: Client, name: str) -> tunnels.ToService:
    """Return the request for a service's tunnels, if the service exists and the user may use it."""
    view = client.service(name)
    if not view.may_use:
        raise Forbidden(f"service {view.name} belongs to {view.user}. Ask them to add you to its --users.")
    return tunnels.ToService(f"{view.user}/{view.name}")


def _to_task(client: Client, id: str, port: int) -> tunnels.ToTask:
    """Return the request for a task's tunnels, if the task is the user's and may yet run."""
    job = client.job(id)
    view = job.show(tasks=0)
    if view.state not in UNFINISHED:
        raise TaskyardError(f"job {job.id} has ended. See `taskyard show {job.id}`.")
    if view.spec is None:
        raise Forbidden(f"job {job.id} belongs to {view.user}. Ask them, or an admin.")
    return tunnels.ToTask(str(job), tunnels.Port(port))
