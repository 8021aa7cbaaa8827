"""Who may use a route. Every route names one of these rules, and it is checked before the body is read."""

from enum import StrEnum

from starlette.responses import Response
from starlette.websockets import WebSocket

from taskyard.model.access import Caller, Role
from taskyard.model.api import Problem
from taskyard.model.errors import Forbidden, TaskyardError
from taskyard.model.text import encode_json
from taskyard.server.auth.access import Access


class Rule(StrEnum):
    """Who may use a route. Each value is its text in the API's reference."""

    ANY_TOKEN = "any token"
    USER = "users"  # and so admins and tasks
    PERSON = "users, but no task"
    JOB_OWNER = "the job's owner"  # of each job in the path
    WORKER_OWNER = "the worker's owner"
    ADMIN = "admins"
    ATTACHER = "any token, but no task"


def check_role(rule: Rule, caller: Caller) -> None:
    """Raise Forbidden unless the caller's role suits the rule.

    Whether they own a job or worker is checked elsewhere.
    """
    if caller.is_admin or rule is Rule.ANY_TOKEN:
        return
    if caller.role is Role.WORKER and rule is not Rule.ATTACHER:
        raise Forbidden("this token can only attach workers. Ask an admin for one with --role user.")
    if caller.job is not None and rule not in (Rule.USER, Rule.JOB_OWNER):
        raise Forbidden("a task may not do this, whoever owns it. Run the command outside the task.")
    if rule is Rule.ADMIN:
        raise Forbidden(f"only an admin may do this, and {caller.user} is a user here. Ask one.")


async def let_in(access: Access, rule: Rule, socket: WebSocket) -> Caller | None:
    """Identify who opens a WebSocket, or refuse them and return None.

    The refusal comes in place of the upgrade, so a stranger's messages are never read.
    """
    try:
        caller = await access.identify(socket)
        check_role(rule, caller)
    except TaskyardError as error:
        body = encode_json(Problem(str(error)))
        await socket.send_denial_response(Response(body, error.http_status, media_type="application/json"))
        socket.state.visit.turn_away()
        return None
    socket.state.visit.read_on()
    return caller
