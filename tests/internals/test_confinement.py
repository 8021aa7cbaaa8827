"""Other libraries' private names are used only in `taskyard/internals`."""

import ast
from pathlib import Path

import taskyard

SOURCE = Path(taskyard.__file__).parent
PUBLIC_DESPITE_THEIR_NAMES = {"_exit", "_replace", "_asdict", "_fields", "_make"}  # of `os` and of named tuples
UNDOCUMENTED_MODULES = ("uvicorn.protocols", "uvicorn.lifespan", "cloudpickle.cloudpickle")


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_DESPITE_THEIR_NAMES


def _defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_self(node.value):
            yield node.attr


def _is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def _foreign_uses(tree, own_names):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr) and node.attr not in own_names:
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names if not prefix.startswith("taskyard")):
                if name.startswith(UNDOCUMENTED_MODULES) or any(map(_is_private, name.split("."))):
                    yield name


def test_no_other_module_uses_a_private_name_of_a_library():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    outside = {path: tree for path, tree in trees.items() if path.parent.name != "internals"}
    own_names = {name for tree in outside.values() for name in _defined_names(tree)}
    uses = {path: list(_foreign_uses(tree, own_names)) for path, tree in trees.items()}

    assert {str(path.relative_to(SOURCE)): uses[path] for path in outside if uses[path]} == {}
    assert "os.environ._data" in uses[SOURCE / "internals/interpreter.py"]  # the search does find such uses
