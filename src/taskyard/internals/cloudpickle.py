"""The layout of what cloudpickle reduces functions, classes, type variables and code to.

Each function takes such a reduction apart, or changes one part of it. Only `own_reducers` imports cloudpickle.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

Reduction = tuple[Any, ...]


class ByValue(NamedTuple):
    """An object that is made empty by `make(*parts)`, and completed by `fill(it, state)`."""

    make: Callable[..., Any]
    parts: tuple[Any, ...]
    fill: Callable[[Any, Any], object]
    state: tuple[dict[str, Any], dict[str, Any]]


def by_value(reduction: Reduction | types.NotImplementedType) -> ByValue | None:
    """Take apart the reduction of a function or a class. None if it is pickled by its name."""
    if not isinstance(reduction, tuple) or len(reduction) != 6:
        return None
    make, parts, state, _, _, fill = reduction
    return ByValue(make, parts, fill, state)


def take_globals(function: ByValue) -> dict[str, Any]:
    """Remove the globals that the function uses from its state, and return them."""
    used: dict[str, Any] = function.state[1]["__globals__"]
    function.state[1]["__globals__"] = {}
    return used


def parts_with_namespace(function: ByValue, namespace: object) -> tuple[Any, ...]:
    """Return the parts that make the function with `namespace` as its `__globals__`."""
    code, _, *rest = function.parts
    return code, namespace, *rest


def class_parts(kind: ByValue, members: dict[str, object] | None, body: dict[str, object]) -> tuple[Any, ...]:
    """Return the parts that make the class without cloudpickle's random id, with these enum members or this body."""
    *parts, _random_id, extra = kind.parts
    parts[3] = parts[3] | body if members is None else members
    return *parts, None, extra


def class_attributes(state: tuple[dict[str, Any], dict[str, Any]]) -> dict[str, Any]:
    """Return the attributes that `fill` sets on a class. Changing the dictionary changes the state."""
    return state[0]


def own_reducers() -> dict[type, Callable[[Any], Any]]:
    """Return cloudpickle's reducers by type, without those of `copyreg`, which its table also leads to."""
    import cloudpickle

    reducers: dict[type, Callable[[Any], Any]] = cloudpickle.Pickler.dispatch_table.maps[0]
    return reducers


def type_variable(variable: object) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Return the reduction of a type variable without cloudpickle's random id. None if it is pickled by name."""
    make, parts = own_reducers()[type(variable)](variable)
    return None if make is getattr else (make, (*parts[:-1], None))


def code_with_its_file(code: types.CodeType) -> Reduction:
    """Reduce code so that it keeps the name of its file, which cloudpickle replaces from version 3.1.3 on."""
    make, parts = own_reducers()[types.CodeType](code)
    return make, tuple(code.co_filename if type(part) is str and part == "<dynamic-code>" else part for part in parts)
