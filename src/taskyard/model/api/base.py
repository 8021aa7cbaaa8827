"""The types that all bodies of the HTTP API share."""

from typing import Annotated

import msgspec

IDLE_SECONDS = 120.0  # the longest that the server holds a request of a client for which nothing happens
WaitSeconds = Annotated[float, msgspec.Meta(ge=0, le=60, description="How long to wait for news before answering.")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=10_000)]


class Problem(msgspec.Struct):
    """The body of every error response."""

    error: str


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of all request bodies and query strings, which reject unknown fields. It has no fields itself."""
