"""Fill templates. Jinja2 is loaded with the first page."""

import re
import time
from functools import cache, partial
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from taskyard.model.reporting import describing, use_words, waiting_forecasts, worker_words
from taskyard.model.reporting.outcomes import describe_pending
from taskyard.model.reporting.reports import FAILURES
from taskyard.model.reporting.services import replicas_text
from taskyard.model.reporting.waiting_words import brief_forecast, remark, short_reason
from taskyard.model.states import STATES, UNFINISHED, UNSUCCESSFUL
from taskyard.model.text import plural, printable
from taskyard.model.units import format_duration, format_hours, format_size
from taskyard.web import drawing, output, plots

if TYPE_CHECKING:
    from jinja2 import Environment


def is_by_script(request: Request) -> bool:
    """Return whether htmx has sent a request, for a part of a page that is already open."""
    return "hx-request" in request.headers


def render(request: Request, template: str, status: int = 200, **context: object) -> Response:
    """Render a template as a response. A full page load also shows and clears the login's pending notices."""
    login = getattr(request.state, "login", None)
    notices: list[str] = []
    if login and not is_by_script(request):
        notices, login.notices = login.notices, []

    def link(**changes: object) -> str:
        """Return this page's address with other values in its query. None removes a value."""
        values = {name: value for name, value in {**request.query_params, **changes}.items() if value not in (None, "")}
        return f"{quote(request.scope['path'])}?{urlencode(values)}".rstrip("?")

    common = {"login": login, "notices": notices, "path": request.scope["path"], "link": link, "now": time.time()}
    common["by_script"] = is_by_script(request)
    return HTMLResponse(_environment().get_template(template).render(common | context, status=status), status)


@cache
def _environment() -> "Environment":
    """Build the Jinja2 environment, with the filters and globals that the templates use."""
    from markupsafe import Markup

    from taskyard.model.templates import html_environment

    def sentences(text: str) -> Markup:
        """Format a command-line message as HTML, with its commands and options as code."""
        parts = re.split(r"(`[^`]*`|(?<!\S)--[a-z-]+)", printable(" ".join((text[:1].upper() + text[1:]).split())))
        code = Markup("<code>{}</code>").format
        return Markup().join(code(part.strip("`")) if at % 2 else part for at, part in enumerate(parts))

    environment = html_environment(__package__)
    environment.filters |= {
        "size": lambda size: format_size(round(size)) if size else "0",
        "duration": lambda seconds: format_duration(max(seconds, 0)),
        "roughly": _roughly,
        "moment": _moment,
        "number": lambda number: f"{number:,.2f}".rstrip("0").rstrip("."),
        "percent": lambda part: f"{part:.0%}",
        "hours": format_hours,
        "plural": plural,
        "segment": lambda name: quote(name, safe="@"),
        "sentences": sentences,
    }
    environment.globals |= {
        "describing": describing,
        "describe_pending": describe_pending,
        "brief_forecast": brief_forecast,
        "drawing": drawing,
        "forecast_sentences": partial(waiting_forecasts.sentences, clock=_moment),
        "output": output,
        "plots": plots,
        "remark": remark,
        "replicas_text": replicas_text,
        "short_reason": short_reason,
        "use_words": use_words,
        "worker_words": worker_words,
        "STATES": STATES,
        "FAILURES": FAILURES,
        "UNFINISHED": UNFINISHED,
        "UNSUCCESSFUL": UNSUCCESSFUL,
    }
    return environment


def _moment(at: float) -> str:
    """Format a Unix time in the server's time zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def _roughly(seconds: float) -> str:
    """Format a duration in its largest whole unit, such as `3h`."""
    unit, size = next((each for each in (("d", 86400), ("h", 3600), ("m", 60)) if seconds >= each[1]), ("s", 1))
    return f"{max(seconds, 0) // size:.0f}{unit}"
