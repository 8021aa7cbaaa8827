"""A call can write anything into its runner's file of results, and the agent reads that file."""

import os
import resource
from contextlib import closing

import pytest

from taskyard import pickling
from taskyard.model.blob_names import RESULT_PREFIX
from taskyard.pickling import RECORD
from taskyard.worker.disk import batches
from taskyard.worker.disk.account_dirs import AccountDir
from taskyard.worker.options import WorkerOptions

RUNNER = 0, 1
NAME = (RESULT_PREFIX + "a" * 64)[:64]


@pytest.fixture
def options(tmp_path):
    made = WorkerOptions(home=str(tmp_path), socket="", name="w")
    for folder in (made.spool, made.file("results")):
        os.makedirs(folder)
    return made


def account_dir_with(options, *records, uid=None):
    account_dir = AccountDir(options, os.getuid() if uid is None else uid)
    for folder in ("spool", "results"):
        os.makedirs(f"{account_dir.folder}/{folder}")
    with open(f"{account_dir.spool}/0.1.results", "wb") as file:
        file.write(b"".join(records))
    return account_dir


def record(position, value=pickling.RETURNED + b"1", seconds=0.1, out=0):
    return RECORD.pack(7, position, seconds, out, 0, len(value)) + value


def read(account_dir, count=2):
    with closing(batches.ResultsFile(account_dir, RUNNER)) as results:
        return results.read_ends((7, 0), count, (1.0, 2.0))


@pytest.mark.parametrize(
    "forged",
    [
        {"seconds": float("nan")},
        {"seconds": -1.0},
        {"out": -1},
        {"out": 2**62},
        {"value": pickling.RETURNED + bytes(2**20)},
        {"value": pickling.RETURNED_BLOB + b"../" * 19 + b"journal"},
        {"value": pickling.RETURNED_BLOB + b"\xff" * 64},
    ],
)
def test_reading_stops_at_a_record_that_no_runner_would_make(options, forged):
    assert [end.count for end in read(account_dir_with(options, record(0), record(1, **forged)))] == [1]


def test_records_beyond_the_batch_are_not_believed(options):
    assert [end.count for end in read(account_dir_with(options, *map(record, range(5))))] == [2]


def test_a_file_that_is_not_the_accounts_own_is_not_read(options):
    assert read(account_dir_with(options, record(0), uid=os.getuid() + 1)) == []


@pytest.mark.parametrize("is_link", [False, True])
def test_a_large_result_is_taken_under_another_name_and_never_through_a_link(options, tmp_path, is_link):
    account_dir = account_dir_with(options, record(0, pickling.RETURNED_BLOB + NAME.encode()))
    (tmp_path / "file").write_text("content")
    (os.symlink if is_link else os.link)(tmp_path / "file", f"{account_dir.folder}/results/{NAME}")
    (end,) = read(account_dir)
    assert end.blobs != [NAME] and end.values == [pickling.RETURNED_BLOB + end.blobs[0].encode()]
    assert os.listdir(options.file("results")) == ([] if is_link else end.blobs)


@pytest.mark.parametrize("use", [lambda file: file.read_ends((7, 0), 1, (1.0, 2.0)), batches.ResultsFile.end])
def test_an_agent_that_is_out_of_descriptors_does_not_take_that_for_having_no_results(options, use):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with closing(batches.ResultsFile(account_dir_with(options, record(0)), RUNNER)) as results:
        with pytest.raises(batches.ResultsUnreadable, match="Too many open files"):
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            try:
                use(results)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert use(results)


def test_a_runner_that_has_made_no_file_has_no_results(options):
    assert read(AccountDir(options, None)) == []
