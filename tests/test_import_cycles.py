"""No module imports itself through others. `make lint` checks the layers above that, with import-linter."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_module_is_in_an_import_cycle():
    """grimp reads the source, so it also sees the imports that are inside a function or under `TYPE_CHECKING`."""
    graph = grimp.build_graph("taskyard", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"each of these modules imports the next: {' -> '.join(reversed(error.args[1]))}")
