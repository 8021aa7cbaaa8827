"""Choose the stages that a job needs, in their order."""

from collections.abc import Iterator

from taskyard.model.command.recipe import Recipe
from taskyard.worker.preparation import environment, setup
from taskyard.worker.preparation.stages import Stage


def is_needed(recipe: Recipe) -> bool:
    """Return whether a job has any stage."""
    return recipe.environment is not None or recipe.setup is not None


def stages_of(recipe: Recipe, job: str, builds: list[float], *, shared_files: bool) -> Iterator[Stage]:
    """Yield a job's stages. The caller applies each to the recipe, and adds its time to `builds`, before the next.

    `job` identifies the job among those of all servers.
    """
    version = job  # of the project's code
    if recipe.environment:
        yield from environment.stages(recipe, recipe.environment)
    if recipe.setup is not None:
        yield setup.stage(recipe, recipe.setup, version, builds)


def import_builders() -> None:
    """Import what stages import only when needed, before a switch to an account that may not be able to read it."""
    import hashlib  # noqa: F401

    import packaging.specifiers  # noqa: F401

    import taskyard.worker.preparation.installing  # noqa: F401
