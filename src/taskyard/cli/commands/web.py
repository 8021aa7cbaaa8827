"""The command `web`."""

import os
import socket

import click

from taskyard.cli.commands.admin.completion import job_ids
from taskyard.cli.options import Bounded
from taskyard.cli.terminal import notify
from taskyard.client import Client
from taskyard.model.access import Role
from taskyard.model.errors import Forbidden, TaskyardError, Unavailable
from taskyard.model.messages.endpoint import Endpoint
from taskyard.system.home import account_name
from taskyard.transport import http_client

_ANSWER_SECONDS = 60.0


@click.command()
@click.argument("id", required=False, shell_complete=job_ids)
@click.option(
    "--port", type=Bounded(65535), default=0, metavar="N", help="The port to serve on; any free one by default."
)
@click.option("--no-browser", is_flag=True, help="Print the link without opening a browser.")
def web(id: str | None, port: int, no_browser: bool) -> None:
    """Show the cluster in a browser, until Ctrl-C.

    This prints a link that logs the browser in, and that opens job ID if you give one. The pages are served on
    127.0.0.1 to your account only, even if the server is remote. They also work through `ssh -L`, on any local port.
    """
    import threading
    import webbrowser

    from starlette.concurrency import run_in_threadpool

    from taskyard.web import loopback

    with loopback_listener(port) as listener:
        client = Client()
        if (who := client.identity()).role is Role.WORKER:
            raise Forbidden("this token can only attach workers. Ask an admin for one with --role user.")
        destination = "" if id is None else f"&next=/jobs/{client.job(id)}"
        gate = loopback.LoopbackGate(
            lambda *request: run_in_threadpool(send_once, client.endpoint, *request), who.user, who.role is Role.ADMIN
        )
        port = listener.getsockname()[1]
        link = f"http://127.0.0.1:{port}/login?secret={{}}{destination}".format
        click.echo(link(gate.secret))
        notify("open that link in a browser, and keep it to yourself; Ctrl-C ends this")
        if "SSH_CONNECTION" in os.environ:
            tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {account_name()}@{socket.gethostname()}"
            notify(f"from your own machine, first run `{tunnel}`")
        # With no screen, `webbrowser` would start a browser in this terminal.
        if not no_browser and any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")):
            threading.Thread(target=webbrowser.open, args=[link(gate.single_secret())], daemon=True).start()
        loopback.serve(gate, listener)


def loopback_listener(port: int) -> socket.socket:
    """Open a listening socket on loopback. Port 0 takes any free port."""
    try:
        return socket.create_server(("127.0.0.1", port), backlog=4096)
    except OSError as error:
        raise TaskyardError(f"cannot use port {port}: {os.strerror(error.errno or 0)}. Give another --port.") from None


def send_once(server: Endpoint, method: str, target: str, body: bytes) -> bytes:
    """Send one request to the server, without retrying.

    A page or `top` updates by itself, and must not start a server that has been stopped.
    """
    try:
        return http_client.request(server, method, target, body, timeout=_ANSWER_SECONDS)
    except http_client.NoAnswer as failure:
        raise Unavailable(f"no server answers at {server} ({failure}). See `taskyard server status`.") from None
