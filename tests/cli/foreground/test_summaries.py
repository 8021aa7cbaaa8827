"""What `run` and `wait` say beyond the tasks' own output."""

import pytest

from tests.rig import until


def test_leftover_processes_are_reported_though_the_task_succeeded(shared):
    assert "succeeded: it left 1 process" in shared.cli("run", "--shell", "sleep 999 &").stderr
    job = shared.submit(shell="test {} != 7 || (sleep 999 &)", array="6-8")
    assert f"{job}.7 succeeded: it left 1 process" in shared.cli("wait", job).stderr
    assert "exit status 3; it left" in shared.cli("run", "--shell", "sleep 999 & exit 3", status=3).stderr


@pytest.mark.parametrize(("retries", "status"), [(0, 1), (1, 0)])
def test_the_worker_on_which_tasks_failed_is_named(yard, retries, status):
    yard.add_worker("odd", "--cpus", 2)
    script = "until test -e go; do sleep 0.05; done; test $TASKYARD_WORKER != odd"
    job = yard.submit(shell=script, array="1-4", retries=retries)
    until(lambda: job.show().counts == {"running": 4})
    (yard.dir / "go").touch()
    assert "attempts failed on worker odd" in yard.cli("wait", job, status=status).stderr
