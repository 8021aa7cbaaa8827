"""Make the times of a submission independent of the server's time zone, and check them before anything is sent."""

import time
import warnings

from taskyard.model.command.spec import JobSpec, about
from taskyard.model.errors import BadInput
from taskyard.model.timing.moments import pinned, zone_named
from taskyard.model.timing.recurrence import is_cron
from taskyard.model.timing.schedules import first_start


def localize(spec: JobSpec) -> None:
    """Pin `begin` to this process's time zone, and name that zone for a cron expression, unless the spec names one."""
    now = time.time()
    with about("--timezone"):
        zone = zone_named(spec.timezone)
    if spec.begin is not None:
        with about("--begin"):
            spec.begin = pinned(spec.begin, now, zone)
    if spec.every is not None:
        spec.timezone = (spec.timezone or _own_zone_name()) if is_cron(spec.every) else None
    first_start(spec, now)


def _own_zone_name() -> str:
    """Return the IANA name of this process's time zone."""
    import tzlocal

    try:
        with warnings.catch_warnings(action="error"):  # it warns if the name disagrees with the clock
            name = str(tzlocal.reload_localzone())
        zone_named(name)
    except (LookupError, ValueError, UserWarning):
        if time.timezone or time.daylight:
            raise BadInput(
                "--every: the name of this machine's time zone is not known. Give it, as in --timezone Europe/Berlin."
            ) from None
        return "UTC"
    return name
