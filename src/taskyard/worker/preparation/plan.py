"""Choose the stages that a job needs, in their order, and where their results are kept."""

import os
from collections.abc import Iterator

from taskyard.model.command.recipe import Recipe
from taskyard.worker.host.accounts import Account
from taskyard.worker.options import WorkerOptions
from taskyard.worker.preparation import environment, setup
from taskyard.worker.preparation.stages import Stage


def cache_root(options: WorkerOptions, account: Account | None) -> str:
    """Return the folder of the caches of an account, or with None of the worker's own."""
    if account:
        return os.path.join(os.fsdecode(account.home), ".cache", "taskyard", os.uname().nodename)
    return os.environ.get("TASKYARD_CACHE") or os.path.join(options.home, "cache")


def is_needed(recipe: Recipe) -> bool:
    """Return whether a job has any stage."""
    has_code = bool(recipe.work_folder or (recipe.code and recipe.code.modules))
    return has_code or recipe.environment is not None or recipe.setup is not None


def stages_of(recipe: Recipe, job: str, builds: list[float], *, shared_files: bool) -> Iterator[Stage]:
    """Yield a job's stages. The caller applies each to the recipe, and adds its time to `builds`, before the next.

    `job` identifies the job among those of all servers.
    """
    from taskyard.worker.work_folder import stages as code

    project = recipe.code and recipe.code.project
    version = project.version if project else job  # of the project's code
    yield from code.first_stages(recipe, shared_files=shared_files)
    if recipe.environment:
        yield from environment.stages(recipe, recipe.environment)
    if recipe.setup is not None:
        yield setup.stage(recipe, recipe.setup, version, builds)
    yield from code.last_stages(recipe, shared_files=shared_files)


def import_builders() -> None:
    """Import what stages import only when needed, before a switch to an account that may not be able to read it."""
    import hashlib  # noqa: F401

    import packaging.specifiers  # noqa: F401

    import taskyard.transport.tls
    import taskyard.worker.preparation.installing
    import taskyard.worker.work_folder.stages
    import taskyard.worker.work_folder.unpacking  # noqa: F401
