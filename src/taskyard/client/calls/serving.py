"""Describe a service that answers requests with a function and a context, for `Client.serve`."""

import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from taskyard.client.calls import contexts, packing
from taskyard.inheritance import setup
from taskyard.inheritance.served import Served
from taskyard.model.command.service import parse_replicas
from taskyard.model.command.spec import about, check_count
from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.model.units import parse_duration


def service_options(
    function: Callable[..., Any], context: object, batch: int | None, batch_wait: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options of `start_service` for this function. The context supplies those that are not `given`."""
    if not callable(function):
        raise BadInput(f"{quoted(repr(function))} is no function. Give one that takes the context and a request.")
    context = contexts.as_context(context)
    check_count(batch, "batch", 1)
    with about("batch_wait"):
        wait_seconds = parse_duration(batch_wait)
    size, needs = context.size, packing.Needs()
    if size.max_replicas and parse_replicas(str(given.get("replicas", 1)))[1] > size.max_replicas:
        raise BadInput(f"replicas is past the context's max_replicas of {size.max_replicas}. Ask for fewer.")
    served = Served(
        setup=setup.capture(os.urandom(8).hex(), detach=True),
        function=packing.dumps(function, needs),
        context=context.content,
        batch=batch,
        batch_wait_seconds=wait_seconds,
    )
    if needs.contexts:
        raise BadInput("the function refers to a context. Give that to `serve`, which passes it to the function.")
    defaults = {
        "mem": size.mem,
        "gpus": size.gpus,
        "gpu_mem": size.gpu_mem,
        "keep": size.keep,
        "replicas": f"1-{size.max_replicas or 1}",
        "per_replica": 2 * (batch or 1),
        "resend": True,
    }
    return defaults | dict(given) | {"python": contexts.python_spec(), "function": pickle.dumps(served)}
