"""Which skipped calls a retry of the job before them brings back."""

import pytest

from taskyard.model.command.python_spec import PythonSpec
from tests.core import driving
from tests.core.calling import call_again, close, open_context


@pytest.mark.parametrize(
    ("detach", "has_context", "state"), [(False, False, "skipped"), (True, True, "skipped"), (True, False, "succeeded")]
)
def test_a_skipped_call_runs_after_a_retry_only_if_it_still_has_all_that_it_needs(desk, detach, has_context, state):
    desk.add_worker("a")
    first, context = desk.submit(), open_context(desk) if has_context else None
    python = PythonSpec(executable="python", version="3.12", detach=detach, context=context)
    job = desk.do(driving.submit, desk.store, python=python, after=first)
    call_again(desk, job)
    desk.finish(first, exit_code=1)
    close(desk, job)
    desk.pass_time(60)
    desk.retry(first)
    desk.finish_all()
    assert desk.state(job) == state
