"""The API for tokens."""

from msgspec.structs import asdict

from taskyard.model.access import CreatedToken, Identity, NewToken, Token, TokenView
from taskyard.model.resources import check_name
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule

operations = Operations()


@operations.add("GET", "/identity", Rule.ANY_TOKEN)
async def identity(call: Call) -> Identity:
    """Who the server takes the caller for, and the addresses that it has."""
    addresses = call.server.access.addresses()
    return Identity(user=call.user, role=call.caller.role, job=call.caller.job, addresses=addresses)


@operations.add("GET", "/tokens", Rule.ADMIN)
async def list_tokens(call: Call) -> list[TokenView]:
    """The tokens, without their secrets."""
    return list(map(_view, call.server.access.tokens()))


@operations.add("POST", "/tokens", Rule.ADMIN)
async def create_token(call: Call, body: NewToken) -> CreatedToken:
    """Make a token. Only this answer has its join string."""
    token, join = await call.server.access.create(body)
    return CreatedToken(**asdict(_view(token)), join=join)


@operations.add("DELETE", "/tokens/{token}", Rule.ADMIN)
async def revoke_token(call: Call, token: str) -> None:
    """Revoke a token, and end the connections that use it."""
    await call.server.access.revoke(check_name(token, "token"), sparing=call.request.state.visit)


def _view(token: Token) -> TokenView:
    """Describe a token for the API, without its secret."""
    caller = token.caller
    return TokenView(
        name=token.name, user=caller.user, role=caller.role, may_share=caller.may_share, created_at=token.created_at
    )
