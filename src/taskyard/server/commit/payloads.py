"""Add to each assignment what its tasks are to run, which the scheduler never sees."""

from collections.abc import Iterable

from msgspec import msgpack

from taskyard.core.scheduler import Scheduler
from taskyard.model.addressing.spans import positions
from taskyard.model.calls import Append
from taskyard.model.messages.wire import Assign
from taskyard.store import call_links, commands, values
from taskyard.store.database import Connection, Store


class PayloadFiller:
    """Fills assignments with their commands, items and calls' arguments."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recipes: dict[int, bytes] = {}  # of the jobs that were last assigned
        self._itemless: set[int] = set()  # those of them whose tasks have no items

    def fill(self, scheduler: Scheduler, assignments: list[Assign], appended: list[Append]) -> dict[int, Exception]:
        """Fill in the assignments of a committed turn, and return the error of each that failed, by its id.

        `appended` holds the calls that came in that turn.
        """
        self._recipes = {each.job: self._recipes[each.job] for each in assignments if each.job in self._recipes}
        self._itemless &= self._recipes.keys()
        try:
            self._fill_all(scheduler, assignments, appended)
        except Exception:  # the turn is committed, so the others must still go out
            return {each.id: error for each in assignments if (error := self._fill_alone(scheduler, each, appended))}
        return {}

    def forget(self, jobs: Iterable[int]) -> None:
        """Have these jobs' recipes read from the store again, since they have changed."""
        for job in jobs:
            self._recipes.pop(job, None)

    def _fill_all(self, scheduler: Scheduler, assignments: list[Assign], appended: list[Append]) -> None:
        """Fill in the assignments from memory where that is possible, and the rest from the store."""
        if unfilled := [each for each in assignments if not self._from_memory(each, appended)]:
            with self._store.reading() as db:
                for assign in unfilled:
                    self._from_store(db, scheduler, assign)
        if linked := [each for each in assignments if scheduler.jobs.has_links(each.job)]:
            spill = values.Spill(self._store)
            with self._store.reading() as db:
                for assign in linked:
                    call_links.add_inputs(db, assign, spill)
            spill.save()

    def _fill_alone(self, scheduler: Scheduler, assign: Assign, appended: list[Append]) -> Exception | None:
        """Fill in one assignment, and return the error if that fails."""
        try:
            self._fill_all(scheduler, [assign], appended)
        except Exception as error:
            return error
        return None

    def _from_memory(self, assign: Assign, appended: list[Append]) -> bool:
        """Fill in an assignment from the calls that came in this turn. Return False if they do not cover it."""
        if assign.job not in self._recipes or len(assign.spans) > 1:
            return False
        first, last = assign.spans[0]
        for append in appended:
            if append.job == assign.job and append.start <= first and last <= append.start + len(append.items):
                assign.recipe, assign.blobs = self._recipes[assign.job], append.blobs
                assign.items = append.items[first - append.start : last - append.start]
                return True
        return False

    def _from_store(self, db: Connection, scheduler: Scheduler, assign: Assign) -> None:
        """Fill in an assignment by reading its job's recipe and its items from the store."""
        if assign.job not in self._recipes:
            recipe = commands.recipe_of_job(db, assign.job)
            recipe.has_many_tasks = not recipe.python and scheduler.jobs[assign.job].size > 1
            self._recipes[assign.job] = msgpack.encode(recipe)
        assign.recipe = self._recipes[assign.job]
        if assign.kind == "call":
            assign.items, assign.blobs = values.calls_at(db, assign.job, assign.spans)
            return
        assign.indexes = scheduler.jobs.indexes(assign.job, assign.spans)
        if assign.job not in self._itemless:
            assign.items = commands.items_at(db, assign.job, positions(assign.spans))
            if assign.spans and not assign.items:
                self._itemless.add(assign.job)
        if assign.kind == "replica":
            assign.blobs = values.lasting(db, assign.job)
