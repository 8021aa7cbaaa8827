"""What a lot's next task waits for. For most lots that is just their shape."""

from taskyard.core import contexts, parts
from taskyard.core.job import Lot
from taskyard.core.yard import Yard
from taskyard.model.resources import Shape


def next_shape(yard: Yard, lot: Lot) -> Shape | None:
    """None for a call that waits for no room, but for a replica of its context to come free."""
    return contexts.next_shape(yard, lot, lot.job.context) if lot.job.context else parts.next_shape(lot)


def shape_on_a_new_worker(lot: Lot) -> Shape:
    return contexts.with_replica(lot, lot.job.context) if lot.job.context else parts.next_shape(lot)
