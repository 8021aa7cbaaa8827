"""The API for the schedules of `--every`. A submission with `every` makes one."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model import api
from taskyard.model.errors import BadInput, Forbidden, NotFound
from taskyard.model.states import State
from taskyard.model.text import quoted
from taskyard.model.timing.schedules import Schedule, ScheduleView
from taskyard.server.api import submitting
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.store import schedules

operations = Operations()


@operations.add("GET", "/schedules", Rule.USER)
async def list_schedules(call: Call) -> list[ScheduleView]:
    """List the schedules by rising id. A schedule has the id of its first run."""
    return await call.loop.query(lambda db: [_view(call, *each) for each in schedules.listed(db)])


@operations.add("POST", "/schedules/{id}/pause", Rule.JOB_OWNER)
async def pause_schedule(call: Call, id: str) -> ScheduleView:
    """Make no more runs until the schedule is resumed. Runs whose time has come go on."""
    return await _change(call, id, lambda schedule: replace(_withdrawn(call, schedule), paused=True))


@operations.add("POST", "/schedules/{id}/resume", Rule.JOB_OWNER)
async def resume_schedule(call: Call, id: str) -> ScheduleView:
    """Let a paused schedule go on from its next time. The times that passed in the pause are not made up."""

    def resumed(schedule: Schedule) -> Schedule:
        if not schedule.paused:
            return schedule
        if call.user == schedule.user:
            by_admin = submitting.may_run_as_root(call.scheduler, call.caller)
            schedule = replace(schedule, token=call.caller.token, by_admin=by_admin)
        elif call.server.access.is_revoked(schedule.token):
            raise Forbidden(
                f"schedule {schedule.id} was made with a token that is revoked. Ask its owner to resume it."
            )
        return replace(schedule.caught_up(time.time()), paused=False, problem="")

    return await _change(call, id, resumed)


@operations.add("DELETE", "/schedules/{id}", Rule.JOB_OWNER)
async def remove_schedule(call: Call, id: str) -> None:
    """Remove a schedule. Runs whose time has come go on."""

    def remove() -> None:
        call.loop.batch.schedules.records[_withdrawn(call, _named(call, id)).id] = None

    await call.loop.apply(remove)


def _named(call: Call, id: str) -> Schedule:
    """Return the schedule that a path names, in the loop's turn."""
    if not (id.isascii() and id.isdecimal() and len(id) < 18):
        raise BadInput(f"{quoted(id)} is not the id of a schedule. `taskyard schedules` lists them.")
    with call.loop.store.reading() as db:
        if schedule := schedules.current(db, call.loop.batch.schedules, int(id)):
            return schedule
    raise NotFound(f"there is no schedule {id}. `taskyard schedules` lists them.")


def _withdrawn(call: Call, schedule: Schedule) -> Schedule:
    """Cancel the run that was submitted ahead of its time, if there is one, and return the schedule without it."""
    if schedule.is_ahead and schedule.due_at > time.time():
        call.scheduler.handle(events.Cancel({schedule.last_job: None}, api.Cancel()))
        return replace(schedule, is_ahead=False)
    return schedule


async def _change(call: Call, id: str, change: Callable[[Schedule], Schedule]) -> ScheduleView:
    """Change a schedule in the next turn, and describe the result once it is saved."""

    def carry_out() -> Schedule:
        changed = change(_named(call, id))
        call.loop.batch.schedules.records[changed.id] = changed
        return changed

    schedule = await call.loop.apply(carry_out)
    return _view(call, schedule, await call.loop.query(lambda db: schedules.last_state(db, schedule)))


def _view(call: Call, schedule: Schedule, last_state: State) -> ScheduleView:
    """Describe a schedule for the API. Its problem may quote its command, so only its owner and admins see that."""
    return ScheduleView(
        id=schedule.id,
        name=schedule.name,
        user=schedule.user,
        every=schedule.every,
        timezone=schedule.timezone,
        overlap=schedule.overlap,
        paused=schedule.paused,
        next_at=None if schedule.paused else schedule.due_at,
        runs=schedule.runs,
        last_job=schedule.last_job,
        last_state=last_state,
        problem=schedule.problem if schedule.problem and call.caller.owns(schedule.user) else None,
    )
