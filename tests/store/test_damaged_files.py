"""Output and large values that are damaged on the server's disk never pass for what was written."""

import os
from pathlib import Path

import pytest

import taskyard
from tests.rig import until


@pytest.fixture
def executor(yard, monkeypatch):
    monkeypatch.setenv("TASKYARD_HOME", yard.home.path)
    with taskyard.Executor(client=yard.client, detach=True) as made:
        yield made


def change_a_byte_of_the_large_value(rig):
    def found():
        blobs = Path(rig.home.store).glob("blobs/" + "?" * 64)  # the executor's setup may be a large one too
        return [path for path in blobs if bytes(1_000_000) in path.read_bytes()]

    with open(until(found)[0], "r+b") as file:
        file.seek(400_000)
        file.write(b"!")


def test_a_result_with_changed_bytes_is_named_as_damaged(yard, executor):
    future = executor.submit(bytes, 1_000_000)
    assert future.result(60) == bytes(1_000_000)
    executor.shutdown()
    change_a_byte_of_the_large_value(yard)
    with pytest.raises(Exception, match="is damaged"):
        list(yard.client.job(future.task.partition(".")[0]).results())


def test_an_argument_with_changed_bytes_fails_its_call(yard, executor):
    yard.client.drain("w")
    future = executor.submit(sum, bytes(1_000_000))
    change_a_byte_of_the_large_value(yard)
    yard.client.resume("w")
    with pytest.raises(Exception, match="is damaged"):
        future.result(60)


def test_output_that_is_cut_short_or_missing_is_named(yard):
    job = yard.submit(["seq", "1000"])
    job.wait(60)
    path = Path(yard.home.store, "output/0/1")
    for harm in (lambda: os.truncate(path, 100), path.unlink):
        harm()
        assert f"missing from {path}" in yard.cli("logs", job.id, status=1).stderr
