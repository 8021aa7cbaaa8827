"""The API behind `taskyard export`."""

from taskyard.model.reporting.history import HistoryPage, HistoryQuery, Setup
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.store.views import history

operations = Operations()


@operations.add("GET", "/history", Rule.USER)
async def read_history(call: Call, query: HistoryQuery) -> HistoryPage:
    """What the tasks that have run asked for, and how long they waited and ran.

    For the next page, pass the fields of `next`.
    """
    return await call.loop.query(lambda db: history.page(db, query))


@operations.add("GET", "/history/setup", Rule.USER)
async def read_setup(call: Call) -> Setup:
    """The workers and, for an admin, the settings, as a simulation takes them."""
    settings = {key: value for key, value in call.scheduler.chosen_settings().items() if not key.startswith("pools.")}
    workers = call.scheduler.workers.for_simulation()
    return Setup(taskyard_history=1, workers=workers, settings=settings if call.caller.is_admin else None)
