"""Report what `scancel` or `scontrol` could not do. Like Slurm's, they print nothing when all went well."""

from taskyard.model.api import ControlReply
from taskyard.model.reporting.outcomes import describe_pending, first_few
from taskyard.slurm.options import tell


def tell_pending(command: str, result: ControlReply) -> None:
    """Name the requests that wait for a worker that does not answer."""
    for sentence in first_few([describe_pending(each) for each in result.pending if not each.stopping]):
        tell(command, sentence)


def tell_problems(command: str, result: ControlReply) -> bool:
    """Print the request's problems as errors, and return whether it had any."""
    for problem in result.problems:
        tell(command, f"error: {problem}")
    return bool(result.problems)
