"""Faults that the simulation must find when their fix is taken out. Release 0.1.0 had most of them."""

import inspect
import textwrap
from contextlib import contextmanager

from taskyard.core.kinds import call_inputs, calls, nesting
from taskyard.core.lifecycle import dependencies, retries
from taskyard.core.scheduling import backlog, loans, reservation

# Each is a function, with pieces of its source and what stood in their place.
FAULTS = {
    "strict-sharing": (backlog._may_refill, {"queue_cpus.get(request.queue, 0)": "queue_cpus[request.queue]"}),
    "evicted-ancestor": (nesting.inherit, {"parent.config.task_configs[0].request.preemptible": "False"}),
    "revived-call": (calls.CallKind.can_be_restored, {"(self.job.config.accepting or self.rules.detach)": "True"}),
    "lost-timer": (retries.start_back_off, {'("back-off", *pause)': '("back-off", job.id, start)'}),
    "endless-reservation": (reservation.forecast, {"_is_open(cluster, claim, request, slots)": "False"}),
    "uncharged-loan": (loans._record, {"unlent_cpus != allocation.unlent_cpus": "False"}),
    "late-recall": (dependencies._recall_unstarted, {"isinstance(each[1], Ack)": "0"}),
    "early-call": (call_inputs._pass_on, {"if not call.missing:": "if True:"}),
    "forgotten-input": (call_inputs.settle, {"if isinstance(job.tasks.at(position), Finished)": ""}),
}


@contextmanager
def planted(fault):
    """Take one fix out of the core for a while."""
    function, replacements = FAULTS[fault]
    source, compiled = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    for fixed, faulty in replacements.items():
        assert fixed in source, f"{function.__name__} has changed, so the fault {fault} must be planted in another way"
        source = source.replace(fixed, faulty)
    exec(source, compiled)
    fixed_code, function.__code__ = function.__code__, compiled[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = fixed_code
