"""Errors that a user reads. Each message names the cause and the remedy in one or two lines."""


class TaskyardError(Exception):
    """The request was understood, and could not be carried out."""

    http_status = 409
    exit_status = 1


class BadInput(TaskyardError, ValueError):
    """An option, a file, a setting or a request body is wrong. Nothing was changed."""

    http_status = 400
    exit_status = 2


class TooLarge(BadInput):
    """The input is past a stated limit."""

    http_status = 413


class Unauthorized(TaskyardError):
    """The request has no token, or one that the server does not know."""

    http_status = 401


class Forbidden(TaskyardError):
    """The caller is known, and may not do this."""

    http_status = 403


class NotFound(TaskyardError, LookupError):
    """There is no such job, task or worker."""

    http_status = 404


class InternalError(TaskyardError):
    """A bug in Taskyard kept the request from being carried out."""

    http_status = 500

    @classmethod
    def of(cls, error: BaseException) -> "InternalError":
        """Describe a bug by its type alone, since its message may hold another user's data."""
        return cls(f"the server met an internal error ({type(error).__name__}). Its log has the details.")


class Unavailable(TaskyardError):
    """The server does not answer, or cannot save anything just now."""

    http_status = 503


class StandingBy(Unavailable):
    """Another server leads, or is about to."""

    http_status = 421


def error_for(http_status: int, message: str) -> TaskyardError:
    """Rebuild, on the client, the exception that the server answered with this HTTP status."""
    kinds = BadInput, TooLarge, Unauthorized, Forbidden, NotFound, InternalError, Unavailable, StandingBy
    return next((kind for kind in kinds if kind.http_status == http_status), TaskyardError)(message)
