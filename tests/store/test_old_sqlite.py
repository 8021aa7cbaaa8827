"""A server on the SQLite of RHEL 8 and 9."""

import pytest

import taskyard
from tests.rig import needs
from tests.store import old_sqlite


@pytest.mark.parametrize("version", old_sqlite.VERSIONS)
def test_calls_commands_backups_and_pruning_work(rig, monkeypatch, version):
    needs(old_sqlite.is_installed(), "`python -m tests.store.old_sqlite install`")
    rig.cli("server", "start", "--no-worker", env=old_sqlite.environment(version))
    rig.client.config(max_memory_percent=100)
    rig.add_worker("w", "--cpus", 2, "--gpus", "none")
    monkeypatch.setenv("TASKYARD_HOME", rig.home.path)

    executor = taskyard.Executor(client=rig.client)
    futures = [executor.submit(bytes, value) for value in (3, 100_000, bytes(100_000))]
    try:
        assert [len(future.result(20)) for future in futures] == [3, 100_000, 100_000]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    assert rig.cli("run", "--", "echo", "hello").stdout == "hello\n"
    rig.cli("server", "backup", "copy.db")
    assert rig.client.wait([1, 2], 60).counts == {"succeeded": 4}
    assert rig.client.prune("0s") == 2
