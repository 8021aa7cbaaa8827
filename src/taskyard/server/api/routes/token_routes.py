"""The API for tokens."""

from msgspec.structs import asdict

from taskyard.model.access import CreatedToken, Identity, NewToken, RotateToken, Token, TokenUse, TokenView
from taskyard.model.command.spec import about
from taskyard.model.errors import TaskyardError
from taskyard.model.resources import check_name
from taskyard.model.text import abridged, natural_key
from taskyard.model.units import parse_duration
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule

operations = Operations()


@operations.add("GET", "/identity", Rule.ANY_TOKEN)
async def identity(call: Call) -> Identity:
    """Who the server takes the caller for, and the addresses that it has."""
    access, caller = call.server.access, call.caller
    name = access.name_of(caller)
    workers = list(call.scheduler.workers.with_token(caller.token)) if name else []
    return Identity(
        user=call.user, role=caller.role, job=caller.job, addresses=access.addresses(), token=name, workers=workers
    )


@operations.add("GET", "/tokens", Rule.ADMIN)
async def list_tokens(call: Call) -> list[TokenView]:
    """The tokens, without their secrets."""
    return list(map(_view, call.server.access.tokens()))


@operations.add("POST", "/tokens", Rule.ADMIN)
async def create_token(call: Call, body: NewToken) -> CreatedToken:
    """Make a token. Only this answer has its join string."""
    token, join = await call.server.access.create(body)
    return CreatedToken(**asdict(_view(token)), join=join)


@operations.add("GET", "/tokens/{token}", Rule.ADMIN)
async def token_use(call: Call, token: str) -> TokenUse:
    """The workers and unfinished jobs that depend on a token."""
    server, scheduler = call.server, call.scheduler
    token_id = server.access.named(check_name(token, "token")).caller.token
    names, jobs = sorted(scheduler.workers.with_token(token_id), key=natural_key), scheduler.jobs.with_token(token_id)
    attended = [
        job
        for job in jobs
        if scheduler.jobs.needs_its_program(job) or server.stdin.has_sender(job) or server.keystrokes.has_sender(job)
    ]
    workers = [scheduler.workers.view(name, call.user) for name in names]
    return TokenUse(workers=workers, jobs=jobs, attended_jobs=attended)


@operations.add("POST", "/tokens/{token}/rotate", Rule.ADMIN)
async def rotate_token(call: Call, token: str, body: RotateToken) -> CreatedToken:
    """Give a token a new join string, without stopping its workers or tasks. Only this answer has the string.

    The old string works for `grace` longer. Without `grace`, the request is refused if a job would end because its
    program could no longer use the old string.
    """
    with about("--grace"):
        grace_seconds = 0.0 if body.grace is None else parse_duration(body.grace)
    if body.grace is None and (attended := (await token_use(call, token)).attended_jobs):
        raise TaskyardError(
            f"running programs need the old string, or their tasks would stop (job {abridged(attended)}).\n"
            "Add --grace 1d to let it work for that long, or --grace 0s to cut them off now."
        )
    rotated, join = await call.server.access.rotate(check_name(token, "token"), grace_seconds, call.request.state.visit)
    return CreatedToken(**asdict(_view(rotated)), join=join)


@operations.add("DELETE", "/tokens/{token}", Rule.ADMIN)
async def revoke_token(call: Call, token: str) -> None:
    """Revoke a token, and end the connections that use it. Its workers are forgotten once their tasks have stopped."""
    await call.server.access.revoke(check_name(token, "token"), sparing=call.request.state.visit)


def _view(token: Token) -> TokenView:
    """Describe a token for the API, without its secret."""
    caller = token.caller
    return TokenView(
        name=token.name,
        user=caller.user,
        role=caller.role,
        may_share=caller.may_share,
        created_at=token.created_at,
        rotated_at=token.rotation.at if token.rotation else None,
    )
