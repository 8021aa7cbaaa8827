"""The audit of `make vm-test` notices each kind of loss. These tests need no virtual machine."""

import subprocess

import pytest

from tests.vm.audit import Promises, audit
from tests.vm.guest import work

NAME = "array-1-1"


def really_run(index, keep=None):
    done = subprocess.run(["sh", "-c", work.script(NAME, index)], capture_output=True, check=True)
    return index, work.digest(done.stdout[:keep], done.stderr)


def problems_with(**changes):
    promises = Promises()
    promises.note({"acknowledged": 7, "name": NAME})
    promises.note({"succeeded": 7, "ended_at": 100.0})
    job = {"id": 7, "name": NAME, "state": "succeeded", "ended_at": 100.0, "outputs": list(map(really_run, range(4)))}
    return audit(promises, [job | changes])


def test_a_whole_job_passes():
    assert problems_with() == []


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"id": 8}, "job 7 was acknowledged, and is missing"),
        ({"name": "array-2-1"}, "job 7 was acknowledged, and is missing"),
        ({"ended_at": 200.0}, "run again"),
        ({"state": "lost"}, "is lost"),
        ({"outputs": []}, "has 0 of its 4 tasks"),
    ],
)
def test_a_loss_is_named(changes, said):
    assert said in problems_with(**changes)[0]


def test_output_that_lacks_its_last_byte_is_named():
    (problem,) = problems_with(outputs=[*map(really_run, range(3)), really_run(3, keep=-1)])
    assert "the output of task 3" in problem
