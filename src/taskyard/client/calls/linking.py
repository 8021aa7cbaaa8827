"""Turn the futures among the arguments of calls into what the server needs, at the moment when the calls are sent.

The server forgets a result once the client has acknowledged it. So each time that a call is sent, it brings the
endings that this process has heard of by then, and leaves only the others for the server to wait for.
"""

import functools
import pickle
from collections.abc import Mapping
from typing import Any

from taskyard.client.calls import packing
from taskyard.client.calls.packing import CallInputs, Needs, Source
from taskyard.model.call_graph import Ending, Input, Link, Task
from taskyard.model.calls import Append
from taskyard.model.errors import BadInput
from taskyard.model.states import State
from taskyard.pickling import classes, inputs, pickler, script
from taskyard.pickling.results import blob_of


def tie(call: CallInputs | None, of_function: Needs, needs: Needs, session: object) -> CallInputs:
    """Return the ties of a call that has been pickled, and add the blobs that they need to its `needs`.

    `call` has those for resuming it, if any. Futures that the server of this session does not know are refused.
    """
    call = call or CallInputs()
    call.sources = {**of_function.inputs, **(needs.inputs or {})} if of_function.inputs else needs.inputs
    for source in (call.sources or {}).values():
        job = source.origin()[0]
        if job.session is not session:
            raise BadInput("this future belongs to another server or process. Pass its result() instead.")
        if not (call.definitions or job.owner.keeps_results) and (classes.sent_from_script or script.sent_functions):
            name, content = _definitions(len(classes.sent_from_script), tuple(script.sent_functions.values()))
            needs.blobs[name], call.definitions = content, name
            needs.lasting.add(name)
    return call


@functools.lru_cache(maxsize=1)
def _definitions(class_count: int, functions: tuple[object, ...]) -> tuple[str, bytes]:
    """Return the name and content of a blob with the classes and functions that results may refer to by name."""
    known = [*classes.sent_from_script, *functions]
    content = pickle.dumps([definition for definition in map(_definition, known) if definition])
    return Needs().add_blob(content), content


@functools.lru_cache(maxsize=1024)
def _definition(value: Any) -> bytes:
    """Pickle a class or a function of the script.

    Return nothing if it is a function with large globals, refers to a context or a future, or cannot be pickled.
    """
    needs = Needs()
    try:
        if not (isinstance(value, type) or pickler.is_small(value)):
            return b""
        content = packing.dumps(pickler.as_global(value), needs)
    except Exception:  # a result that does refer to it fails to load, and says so
        return b""
    return b"" if needs.contexts or needs.inputs else content


def jobs_are_known(calls: Mapping[int, CallInputs]) -> bool:
    """Return whether each job that these calls take futures from has its id, or never will."""
    jobs = {source.origin()[0] for call in calls.values() if call.sources for source in call.sources.values()}
    return all(job.stream.job or job.stream.is_over for job in jobs)


def link(append: Append, calls: Mapping[int, CallInputs], needs: Needs) -> None:
    """Add the ties of calls, given by position, to their message. Results that need blobs go into `needs`."""
    append.items = items = list(append.items)
    headers = inputs.Headers()
    endings: dict[Task, Ending] = {}
    for position, call in calls.items():
        at = position - append.start
        if at >= len(items) or items[at] is not call.item:  # it was cancelled, or its submission was interrupted
            continue
        if call.resume_key:
            append.keys = append.keys or [b""] * len(items)
            append.keys[at] = call.resume_key
        if call.joins:
            append.links.append(Link(position, [(0, *call.joins)], joins=True))
        elif call.sources:
            at_hand, awaited = _sorted_out(call.sources, endings)
            if at_hand or call.definitions:
                items[at] = headers.make(at_hand, needs.add_blob, call.definitions) + items[at]
            if awaited:
                append.links.append(Link(position, awaited))
    append.endings = list(endings.values())


def _sorted_out(
    sources: Mapping[int, Source], endings: dict[Task, Ending]
) -> tuple[list[tuple[int, bytes]], list[Input]]:
    """Split a call's futures into small results that are at hand, and the rest. Add the latter's endings, if known."""
    at_hand: list[tuple[int, bytes]] = []
    awaited: list[Input] = []
    for key, source in sources.items():
        ending = source.ending()
        has_result = ending is not None and ending.state is State.SUCCEEDED and bool(ending.value)
        if ending and has_result and not blob_of(ending.value):
            at_hand.append((key, ending.value))
            continue
        job, position = source.origin()
        awaited.append((key, job.stream.job or 0, position))
        if ending:
            endings[ending.job, position] = ending
            if not has_result:  # the call ends in the same way, so the others do not matter
                return [], awaited[-1:]
    return at_hand, awaited
