"""Set up Jinja2 for the HTML that Taskyard writes. Jinja2 loads slowly, so import this only when it is needed."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from taskyard.model.text import printable


def html_environment(package: str, folder: str = "templates") -> Environment:
    """Return an environment for the templates in a package's folder. It escapes values, so users' text stays text."""
    return Environment(
        loader=PackageLoader(package, folder),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
