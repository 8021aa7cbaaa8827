"""Workers that come and go leave nothing behind in the core."""

import gc
from types import FunctionType, ModuleType

from taskyard.core.lifecycle import membership, submission
from taskyard.core.scheduling import stepping
from taskyard.model.command import spec as specs
from taskyard.model.messages import wire
from taskyard.model.records import Snapshot
from taskyard.model.resources import Gpu, Load, Offer
from taskyard.model.states import Cause


def step(yard):
    stepping.step(yard)
    stepping.advance(yard, yard.now)


def come_and_go(yard, number):
    """The worker differs from all others in its name, room, size, label and GPU, and runs one task."""
    name = f"gone-{number}"
    gpus = (Gpu("0", f"GPU-{name}", 2**30),)
    offer = Offer(
        name=name,
        host=name,
        capacity=name,
        labels={"id": name},
        cpus=1000,
        mem_bytes=2**30 + number,
        gpus=gpus,
        max_tasks=9,
    )
    fields = {"journal_id": name, "journal_whole": True, "boot_id": name, "store_id": None, "running": [], "ended": []}
    worker = membership.join(yard, wire.Hello(offer=offer, load=Load(10, 2**40), **fields), wire.Welcome("store"))
    step(yard)
    (allocation,) = worker.allocations.values()
    end = wire.Ended(next(allocation.attempt_keys()), Cause.EXITED, 0.0, 60.0, 0, seconds=60.0)
    membership.report(yard, worker, wire.Report(1, ended=[end], leaving=True, gone=True))
    step(yard)


def texts_in(root):
    """Every string that can be reached from an object."""
    seen, pending, texts = set(), [root], set()
    while pending:
        each = pending.pop()
        if isinstance(each, str):
            texts.add(each)
        elif id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen.add(id(each))
            pending += [*gc.get_referents(each), *(each if isinstance(each, dict) else ())]
    return texts


def test_the_core_does_not_grow_with_the_workers_that_have_left():
    yard = stepping.restore(Snapshot(), 0.0)
    submission.submit(yard, specs.job_config_of(specs.JobSpec(command=["true"], array="1-9999", gpus=1), "ann"))
    for number in range(900):
        come_and_go(yard, number)
    texts = texts_in(yard)
    # An index still has the last worker, since it catches up only when it is next used.
    assert {text for text in texts if text.startswith("GPU-gone-")} <= {"GPU-gone-899"}
    # Names are dropped in bulk, once a few hundred have piled up.
    assert texts.isdisjoint(f"gone-{number}" for number in range(600))
