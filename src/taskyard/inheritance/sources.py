"""Read source code to tell a value that a module computes on import from one that the program sets afterwards."""

import ast
import functools
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_CONSTRUCTORS = ("__init__", "__post_init__")


class Changes(NamedTuple):
    """What some code may change in a module after that module has been imported."""

    names: frozenset[str]  # of variables, attributes and dictionary keys
    paths: frozenset[tuple[str, ...]]  # the whole targets, such as ("config", "RATE")
    updated: frozenset[str]  # the containers on which it calls `update`
    passed: frozenset[str]  # what it may change in place, as in `shuffle(DATA)` or `DATA *= 2`
    is_dynamic: bool  # it also sets attributes whose names are known only as it runs


def script_source() -> list[str]:
    """Return the text of the script, or of each cell that a notebook has run."""
    main = vars(sys.modules["__main__"])
    if isinstance(path := main.get("__file__"), str):
        return [read(path)]
    if isinstance(cells := main.get("In"), list):
        return [cell for cell in cells if isinstance(cell, str)]
    words = sys.orig_argv
    return words[words.index("-c") + 1 :][:1] if "-c" in words else []


def read(path: str) -> str:
    """Return the text of a source file, or an empty string if it cannot be read here."""
    import tokenize

    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return ""


def parse(source: str) -> ast.Module:
    """Parse source code. Code that does not parse counts as empty."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the program's own compilation has shown them
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=1024)
def changes_in(source: str, *, is_script: bool) -> Changes:
    """Find what this source code may change in modules after they have been imported.

    The top level of a module counts only where it sets an attribute, since it runs again in each runner.
    """
    names: set[str] = set()
    paths: set[tuple[str, ...]] = set()
    updated: set[str] = set()
    passed: set[str] = set()
    is_dynamic = False
    for node, function in _walk(parse(source)):
        runs_later = is_script or function is not None
        passed.update(_path(each)[-1] for each in _changed_in_place(node))
        match node:
            case ast.Global():
                names.update(node.names)
            case ast.Attribute(ctx=ast.Store()) if not (function in _CONSTRUCTORS and _path(node)[:1] == ("self",)):
                names.add(node.attr)
                paths.add(_path(node))
            case ast.Subscript(ctx=ast.Store()) if runs_later:
                names.update(_path(node.value)[-1:], _texts([node.slice]))
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, name, _]) if runs_later:
                names.update(_texts([name]))
                paths.update((*_path(owner), text) for text in _texts([name]))
                is_dynamic |= not isinstance(name, ast.Constant)
            case ast.Expr(value=ast.Call(func=ast.Attribute() as method) as call) if (
                runs_later
            ):  # such as `X.append(1)`
                names.update(_path(method.value)[-1:], (each.arg for each in call.keywords if each.arg))
                if method.attr == "update":
                    updated.add(receiver := _path(method.value)[-1])
                    is_dynamic |= receiver in ("", "__dict__")  # as in `vars(config).update(...)`
    return Changes(frozenset(names), frozenset(paths), frozenset(updated), frozenset(passed), is_dynamic)


def _changed_in_place(node: ast.AST) -> list[ast.expr]:
    """Return the target of an augmented assignment, or the arguments of a call whose result is not used."""
    match node:
        case ast.AugAssign(target=target):
            return [target]
        case ast.Expr(value=ast.Call() as call) if _path(call.func) != ("print",):
            return [*call.args, *(each.value for each in call.keywords)]
    return []


@functools.lru_cache(maxsize=64)
def computed_names(source: str) -> frozenset[str]:
    """Return the variables, attributes and dictionary keys that a module sets to more than a plain constant."""
    tree = parse(source)
    bodies = [tree.body, *(node.body for node in ast.walk(tree) if isinstance(node, ast.ClassDef))]
    unconditional = {statement for body in bodies for statement in body}
    names: set[str] = set()
    for node, function in _walk(tree):
        match node:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.AugAssign(value=value):
                is_constant = node in unconditional and not isinstance(node, ast.AugAssign) and _is_literal(value)
                has_call = any(isinstance(each, ast.Call) for each in ast.walk(value))
                if (function is None and not is_constant) or (function in _CONSTRUCTORS and has_call):
                    names.update(_assigned_by(node))
            case ast.Dict() if function is None:
                names.update(_texts([k for k, v in zip(node.keys, node.values, strict=True) if not _is_literal(v)]))
            case ast.keyword(arg=str(name)) if function is None and not _is_literal(node.value):
                names.add(name)
            case ast.alias() if function is None:
                names.add(node.asname or node.name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
    return frozenset(names)


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, str | None]]:
    """Yield each node, with the name of the function that it is in."""
    waiting: list[tuple[ast.AST, str | None]] = [(tree, None)]
    while waiting:
        yield (entry := waiting.pop())
        node, function = entry
        inner = node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else function
        waiting += ((child, inner) for child in ast.iter_child_nodes(node))


def _assigned_by(statement: ast.AST) -> Iterator[str]:
    """Yield the names of the variables and attributes that a statement assigns to."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def _path(node: ast.AST) -> tuple[str, ...]:
    """Return the names in `a.b.c`. The first is empty if the innermost part is not a name."""
    if isinstance(node, ast.Attribute):
        return *_path(node.value), node.attr
    return (node.id if isinstance(node, ast.Name) else "",)


def _texts(nodes: list[ast.expr | None]) -> list[str]:
    """Return the values of those nodes that are string literals."""
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _is_literal(node: ast.expr) -> bool:
    """Return whether an expression is made of constants only."""
    return not any(isinstance(each, ast.Name | ast.Call | ast.Attribute) for each in ast.walk(node))
