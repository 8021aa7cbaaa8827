"""Times and recurrences, with the clock faked.

In 2027, Berlin skips the hour from 02:00 on 28 March, and repeats it on 31 October.
"""

import os
import subprocess
import sys
from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest

from taskyard.model.command import spec_checks
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.timing.moments import parse_moment
from taskyard.model.timing.schedules import DUE_VARIABLE, Schedule, first_start
from taskyard.slurm.begin_time import converted

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def shown(seconds):
    return datetime.fromtimestamp(seconds, BERLIN).strftime("%d %H:%M%z")[:-2]


@pytest.mark.parametrize(
    ("now", "text", "expected"),
    [
        ("2027-01-05T12:00+01", "22:00", "2027-01-05T22:00+01"),
        ("2027-01-05T12:00+01", "9:30", "2027-01-06T09:30+01"),
        ("2027-01-05T12:00+01", "01:30:15", "2027-01-06T01:30:15+01"),
        ("2027-01-05T12:00+01", "1h30m", "2027-01-05T13:30+01"),
        ("2027-01-05T12:00+01", "now", "2027-01-05T12:00+01"),
        ("2027-01-05T12:00+01", "Tomorrow 13:00", "2027-01-06T13:00+01"),
        ("2027-01-05T12:00+01", "2027-07-01", "2027-07-01T00:00+02"),
        ("2027-01-05T12:00+01", "2027-07-01 22:00", "2027-07-01T22:00+02"),
        ("2027-01-05T12:00+01", "2027-07-01T22:00Z", "2027-07-01T22:00Z"),
        ("2027-03-27T23:00+01", "22:00", "2027-03-28T22:00+02"),
        ("2027-03-27T23:00+01", "02:30", "2027-03-28T03:30+02"),
        ("2027-03-27T23:00+01", "1d", "2027-03-29T00:00+02"),
        ("2027-10-30T23:00+02", "02:30", "2027-10-31T02:30+02"),
        ("2027-10-30T23:00+02", "22:00", "2027-10-31T22:00+01"),
    ],
)
def test_a_moment_is_read_in_its_writers_zone(now, text, expected):
    assert parse_moment(text, at(now), BERLIN) == at(expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(({"begin": text}, "--begin: .* is not a time") for text in ("25:00", "soon", "", "2027-02-30", "03/04/27")),
        ({"begin": "2200"}, "has no unit"),
        ({"begin": "9999-01-01"}, "past the limit"),
        ({"begin": "2h", "timezone": "../etc/passwd"}, "--timezone: .* is not a time zone"),
        ({"every": "22:00"}, "Or give a cron expression"),
        ({"every": "10ms"}, "too short"),
        ({"every": "61 * * * *"}, "bad minute"),
        ({"every": "0 0 31 2 *"}, "bad day-of-month"),
        ({"every": "* * * * * *"}, "five fields"),
        ({"every": "@reboot"}, "five fields"),
    ],
)
def test_a_mistake_is_named(options, complaint):
    with pytest.raises(BadInput, match=complaint):
        first_start(JobSpec(**options), at("2027-01-05T12:00Z"))


def runs(every, start, hours, down=("2000-01-01", "2000-01-01")):
    """Look at a schedule every few minutes, except while it is down, and return the times for which it makes runs."""
    spec, made = JobSpec(command=["true"], every=every, timezone="Europe/Berlin"), []
    fields = {"id": 1, "user": "", "name": "", "overlap": False, "by_admin": False, "token": "", "last_job": 1}
    schedule = Schedule(every=every, timezone=spec.timezone, due_at=first_start(spec, at(start)), **fields)
    for now in range(int(at(start)), int(at(start)) + hours * 3600, 200):
        if schedule.due_at <= now and not at(down[0]) <= now < at(down[1]):
            spec_checks.check(run := schedule.next_run(spec, now))
            made.append(shown(int(run.task_env[DUE_VARIABLE])))
            schedule = schedule.caught_up(now)
    return made


def test_a_daily_run_is_made_once_on_the_days_when_the_clock_changes():
    assert runs("30 2 * * *", "2027-03-27T00:00+01", 72) == ["27 02:30+01", "28 03:00+02", "29 02:30+02"]
    assert runs("30 2 * * *", "2027-10-30T00:00+02", 72) == ["30 02:30+02", "31 02:30+02", "01 02:30+01"]
    assert runs("30 2 * * *", "2027-10-31T02:10+01", 30) == ["01 02:30+01"]


def test_an_hourly_run_and_an_interval_follow_real_time_through_a_change():
    for every in ("@hourly", "1h"):
        assert runs(every, "2027-03-28T01:00+01", 3) == ["28 01:00+01", "28 03:00+02", "28 04:00+02"]
        assert runs(every, "2027-10-31T01:00+02", 4) == ["31 01:00+02", "31 02:00+02", "31 02:00+01", "31 03:00+01"]


def test_after_downtime_one_run_is_made_up_and_the_rhythm_stays():
    down = "2027-10-29T12:00+02", "2027-10-31T02:10+01"
    assert runs("30 2 * * *", "2027-10-29T00:00+02", 96, down) == ["29 02:30+02", "31 02:30+02", "01 02:30+01"]
    assert runs("12h", "2027-10-29T02:00+02", 62, down) == ["29 02:00+02", "31 02:00+02", "31 13:00+01"]


SPEC = """
from taskyard.client.submission.specs import job_spec
spec = job_spec(["true"], {"begin": "2027-07-01 22:00"} | eval(input()))
print(spec.begin, spec.timezone)
"""


@pytest.mark.parametrize(
    ("zone", "options", "expected"),
    [
        ("America/New_York", {"every": "@daily"}, "2027-07-01T22:00:00-04:00 America/New_York"),
        ("America/New_York", {"every": "@daily", "timezone": "Asia/Tokyo"}, "2027-07-01T22:00:00+09:00 Asia/Tokyo"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", {"every": "1h"}, "2027-07-01T22:00:00+02:00 None"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", {"every": "@daily"}, "Give it, as in --timezone"),
    ],
)
def test_a_submission_carries_its_submitters_zone(zone, options, expected):
    environment = os.environ | {"TZ": zone}
    done = subprocess.run(
        [sys.executable, "-c", SPEC], input=repr(options), env=environment, capture_output=True, text=True
    )
    assert expected in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("slurms", "ours"),
    [
        ("now", "0s"),
        ("now+60", "60s"),
        ("now+1hour", "1h"),
        ("now+2weeks", "2w"),
        ("16:00", "16:00"),
        ("4:30PM", "16:30"),
        ("12am", "00:00"),
        ("teatime", "16:00"),
        ("tomorrow", "tomorrow 00:00"),
        ("2027-01-20T12:34:00", "2027-01-20 12:34:00"),
        ("03/01/28-noon", "2028-03-01 12:00"),
        ("010528", "2028-01-05 00:00"),
        ("01.05", "2028-01-05 00:00"),
    ],
)
def test_slurms_notation_is_converted(slurms, ours):
    assert converted(slurms, date(2027, 6, 1)) == ours
