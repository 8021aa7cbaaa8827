"""The bodies that answer a submission, and that give one back for `resubmit`."""

import msgspec

from taskyard.model.command.spec import JobSpec


class Submitted(msgspec.Struct):
    """The response to a submission."""

    id: int  # of the job
    notices: list[str] = []  # warnings to show to the submitter


class Submission(msgspec.Struct):
    """What it takes to submit a job again."""

    id: int  # of the job
    spec: JobSpec
    had_notifications: bool  # whose targets are secret, and so are not in `spec`
