"""A client that cannot connect again keeps its calls for as long as it may be alive."""

import os
import signal
import subprocess
import sys

import pytest

from taskyard.system import presence
from tests.contexts.programs import Program
from tests.rig import PATIENCE_SECONDS, kill

CLIENT = """
    def wait(number):
        while not os.path.exists("go"):
            time.sleep(0.01)
        return number
    pool = taskyard.Executor()
    futures = [pool.submit(wait, number) for number in range(3)]
    tell(*pool.jobs)
    tell(*[repr(future.exception() or future.result()) for future in futures])
"""


@pytest.mark.slow
def test_a_stopped_client_keeps_its_calls_across_a_restart_and_a_dead_one_does_not(yard):
    with Program(yard, CLIENT) as stopped, Program(yard, CLIENT) as dead:
        stopped.told()
        (abandoned,) = dead.told()
        for program in (stopped, dead):
            os.kill(program.process.pid, signal.SIGSTOP)
        kill(yard.server_pid)
        kill(dead.process.pid)
        yard.start(worker=False)
        assert yard.client.wait(abandoned, PATIENCE_SECONDS).counts == {"cancelled": 3}
        (yard.dir / "go").touch()
        os.kill(stopped.process.pid, signal.SIGCONT)
        assert stopped.told() == ["0", "1", "2"]
        dead.process.returncode = 0


def _name(*, machine=None, boot=None):
    own = presence.new_name().split("/")
    return "/".join([machine or own[0], boot or own[1], *own[2:]])


def test_a_name_tells_whether_its_process_lives():
    code = "from taskyard.system import presence; print(presence.new_name())"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
    with_a_reused_id = ended.replace(f"/{ended.split('/')[3]}/", f"/{os.getpid()}/")
    assert presence.is_alive(_name()) is True
    assert presence.is_alive(_name(machine="other", boot="other")) is None
    assert [presence.is_alive(name) for name in (ended, with_a_reused_id, _name(boot="earlier"), "")] == [False] * 4
