"""The commands `login` and `logout`."""

import os
import select
import socket
import sys
from getpass import getpass

import click
from msgspec.structs import replace

from taskyard.cli import hidden_server
from taskyard.cli.terminal import notify
from taskyard.client import BadInput, Client, TaskyardError
from taskyard.client.daemon import kept_worker
from taskyard.model.access import Role
from taskyard.model.errors import Unauthorized
from taskyard.model.messages.endpoint import Endpoint, parse_endpoint
from taskyard.model.text import plural
from taskyard.system.home import Home, lock_holder, login_path, read_login, replace_file

_PIPE_SECONDS = 5.0  # under `ssh HOST COMMAND`, stdin is a pipe that stays open and silent


@click.command()
@click.argument("string", envvar="TASKYARD_JOIN", required=False)
@click.option(
    "--worker", is_flag=True, help="Also run a worker for your own tasks on this host, until `taskyard logout`."
)
def login(string: str | None, worker: bool) -> None:
    """Log in to a server, so that later commands use it.

    STRING is a join string from `taskyard token create`. To keep it out of process lists, set TASKYARD_JOIN, or leave
    it out or give -, and it is asked for or read from stdin.

    Once you are logged in, `login --worker` needs no join string, but it uses one that is piped to it.
    """
    path = login_path()
    if worker and string is None and os.path.exists(path):
        endpoint = _piped_or_saved(path)
    else:
        endpoint = parse_endpoint(_read_join_string() if string in (None, "-") else string or "")
    identity = (client := Client(endpoint.text())).identity()
    if identity.role is Role.WORKER:
        raise BadInput("this join string can only attach workers. Give it to `taskyard worker --join`.")
    if endpoint.addresses:  # a standby may have been added since the string was made
        endpoint = replace(endpoint, addresses=tuple(dict.fromkeys([*endpoint.addresses, *identity.addresses])))
    Home(os.path.dirname(path)).create()
    home = Home()
    worker = worker or kept_worker.is_kept(home)
    if worker and _needs_new_worker(home, path, endpoint, client) and (pid := kept_worker.dismiss(home)):
        raise TaskyardError(
            f"the worker of your last login is finishing its tasks. Wait, or `kill {pid}`; then try again."
        )
    replace_file(path, os.fsencode(endpoint.text()))
    notify(f"logged in to {endpoint} as {identity.user} ({identity.role})")
    if os.environ.get("TASKYARD_SERVER"):
        notify("TASKYARD_SERVER is set, and comes before this login; unset it")
    hidden_server.mention(only_once=False)
    if worker:
        view, problem = kept_worker.keep(home, os.path.abspath(path), client)
        notify(f"worker {view.name} offers {plural(view.cpus, 'CPU')} and {plural(len(view.gpus), 'GPU')}")
        if problem:
            notify(f"it will not come back after a reboot, and may end with your session: {problem}")
            notify("`taskyard login --worker` starts it again")
        if lock_holder(home.automatic_worker_lock) not in {None, *_pids_here(client)}:
            notify("a server of your own also schedules tasks on this host; `taskyard server stop` ends that")


def _read_join_string() -> str:
    """Read a join string from stdin, without showing it on a terminal."""
    if sys.stdin is None:  # it was closed
        return ""
    return getpass("Join string (not shown): ") if sys.stdin.isatty() else sys.stdin.readline()


def _piped_or_saved(path: str) -> Endpoint:
    """Return the join string on stdin, or else the saved login. If the server refuses that, ask for a new string."""
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    has_arrived = is_piped and bool(select.select([sys.stdin], [], [], _PIPE_SECONDS)[0])
    if has_arrived and (line := _read_join_string().strip()):
        try:
            return parse_endpoint(line)
        except BadInput as error:
            raise BadInput(f"stdin: {error}\nTo keep your saved login instead, add `< /dev/null`.") from None
    if (saved := read_login(path)) is None:
        return parse_endpoint(_read_join_string())
    try:
        Client(saved.text()).identity()
    except Unauthorized:
        if not has_arrived:
            notify("the server refuses your saved login, so a new join string is needed")
            if line := _read_join_string().strip():
                return parse_endpoint(line)
        raise
    if is_piped and not has_arrived:
        notify("no join string came on stdin, so your saved login is used; `login --worker -` waits for one")
    return saved


def _pids_here(client: Client) -> list[int]:
    """Return the process ids of the server's workers on this host."""
    return [each.pid for each in client.workers() if each.host == socket.gethostname()]


def _needs_new_worker(home: Home, path: str, endpoint: Endpoint, client: Client) -> bool:
    """Return whether the kept worker must be replaced, because the new login has another token or other addresses.

    A worker that joined before its token was rotated stays, since the server still lets it in.
    """
    if (attached := kept_worker.attached(home, client)) and attached.name in client.identity().workers:
        return False
    try:
        return read_login(path) != endpoint
    except BadInput:  # it is damaged, and about to be replaced
        return True


@click.command()
def logout() -> None:
    """Log out, and use the local server again.

    A worker that `login --worker` started exits once its tasks have finished. The token stays valid until an admin
    revokes it.
    """
    if pid := kept_worker.dismiss(Home()):
        notify(f"your worker will end once its tasks have; `kill {pid}` stops them now")
    try:
        os.unlink(login_path())
    except FileNotFoundError:
        notify("you were not logged in")
    else:
        notify("logged out")
    if os.environ.get("TASKYARD_SERVER"):
        notify("TASKYARD_SERVER is set, so commands still use the server that it names; unset it")
