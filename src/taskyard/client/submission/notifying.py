"""Check the targets of notifications with Apprise before they are sent to the server, which does not import it."""

import warnings
from collections.abc import Iterable

from taskyard.model.errors import BadInput
from taskyard.model.notifications import targets


def checked(given: str | Iterable[str]) -> list[str]:
    """Return one or more targets as a list. Raise BadInput for any that nothing could be sent to."""
    named = [given] if isinstance(given, str) else list(map(str, given))
    targets.check_targets(named)
    for target in named:
        if targets.split(target) and not targets.is_webhook(target) and not _suits_apprise(target):
            raise BadInput(f"Apprise does not accept the URL {targets.label(target)}. Check it against its manual.")
    return named


def _suits_apprise(url: str) -> bool:
    """Whether Apprise knows the URL's service, and finds all that the service needs in it."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of modules that its plugins import
        import apprise

        return apprise.Apprise.instantiate(url) is not None


def events(given: str | Iterable[str]) -> list[str]:
    """Return the names of events as a list, from a list or from text with commas."""
    texts = [given] if isinstance(given, str) else map(str, given)
    return list(dict.fromkeys(name.strip() for text in texts for name in text.split(",")))
