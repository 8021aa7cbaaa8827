"""Find the files of the running Taskyard's dependencies, to check them or lend them to another environment."""

from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def dependencies() -> list[Distribution]:
    """Return the installed distributions that Taskyard needs, directly or through others. Its extras are left out."""
    found: dict[str, Distribution] = {}
    waiting = [distribution("taskyard")]
    for each in waiting:
        for requirement in map(Requirement, each.requires or []):
            name = canonicalize_name(requirement.name)
            if name in found or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
                continue
            try:
                found[name] = distribution(name)
            except PackageNotFoundError:  # a system's packages may have no metadata
                continue
            waiting.append(found[name])
    return list(found.values())


def unmet_requirements() -> list[str]:
    """Describe each of Taskyard's direct dependencies that is missing or too old."""
    unmet = []
    for requirement in map(Requirement, distribution("taskyard").requires or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        try:
            if not requirement.specifier.contains(found := distribution(requirement.name).version, prereleases=True):
                unmet.append(f"Taskyard needs {requirement}, and {found} is installed")
        except PackageNotFoundError:
            unmet.append(f"Taskyard needs {requirement}, which is not installed")
    return unmet


def top_level() -> list[str]:
    """Return the paths of Taskyard's package, and of the top-level modules and metadata of its dependencies."""
    paths = {"taskyard": str(Path(__file__).parents[1])}
    for each in dependencies():
        for name in {file.parts[0] for file in each.files or []} - {"..", "bin", "__pycache__"}:
            paths[name] = str(each.locate_file(name))
    return list(paths.values())
