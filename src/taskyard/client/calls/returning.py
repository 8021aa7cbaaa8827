"""Bring back the files that an executor's calls wrote in a snapshot, once it has shut down."""

import sys

from taskyard.client.requests.calls import CallRequests
from taskyard.model.errors import TaskyardError

_JOBS_AT_ONCE = 1000
_ENDING_SECONDS = 5.0  # for the server to close jobs whose results have all been delivered


def bring_files_back(client: CallRequests, jobs: list[int]) -> None:
    """Fetch these jobs' files into their project. Print a notice only for conflicts and failures."""
    for at in range(0, len(jobs), _JOBS_AT_ONCE):
        try:
            progress = client.wait(jobs[at : at + _JOBS_AT_ONCE], timeout=_ENDING_SECONDS)
            for job, index in progress.remarked[:1]:
                _tell(f"call {job}.{index}: {client.show(f'{job}.{index}').tasks[0].attempts[-1].detail}")
            for job in progress.with_files if progress.finished else progress.jobs:
                if (done := client.fetch_into_project(job)).renamed or done.saved or done.problems:
                    _tell(done.summary())
        except TaskyardError as error:
            _tell(f"the files that the calls wrote were not fetched: {error}")


def _tell(text: str) -> None:
    print(f"taskyard: {text}", file=sys.stderr)
