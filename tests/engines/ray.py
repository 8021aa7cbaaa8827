"""A real Ray of one node, on which Taskyard is not installed."""

import socket
import subprocess
from contextlib import contextmanager
from functools import partial
from importlib.metadata import distributions

import httpx

from benchmarks.confined_ray import DASHBOARD_PORT, MAKE_TOKEN, START_HEAD, confined_environment
from tests.engines.daemons import INSTALLED, daemons
from tests.rig import needs, until

_VENV = INSTALLED / "ray"
_AGENT_PORT = 52365  # the dashboard hands jobs to this agent


class Ray:
    address = f"http://127.0.0.1:{DASHBOARD_PORT}"

    def __init__(self, processes):
        self.daemons, self.dir = processes, processes.dir
        self.token_file = self.dir / ".ray" / "auth_token"
        self.env = {"RAY_AUTH_TOKEN_PATH": str(self.token_file)}  # what a server needs
        self.earlier = set()  # the ids of jobs that other tests have left

    def api(self, method, path, **options):
        token = {"Authorization": f"Bearer {self.token_file.read_text().strip()}"}
        return httpx.request(method, f"{self.address}/api/{path}", headers=token, timeout=60, **options)

    def jobs(self):
        listed = self.api("GET", "jobs/").raise_for_status().json()
        return [job for job in listed if job["submission_id"] not in {None, *self.earlier}]


@contextmanager
def running_ray():
    """With 2 CPUs and 2 made-up GPUs. Until the end, the caller is in Ray's network, where only loopback is up."""
    needs((_VENV / "bin" / "ray").exists(), "Ray, which scripts/engines.sh installs")
    installed = {d.name: d.version for d in distributions(path=[str(p) for p in _VENV.glob("lib/*/site-packages")])}
    assert "taskyard" not in installed
    # A raylet gives up if its agent takes too long to load, as it may while other tests keep the machine busy.
    for tries_left in (2, 1, 0):
        with daemons() as processes:
            head = _start(processes, installed["ray"])
            until(partial(_has_settled, processes, head), "Ray to start", seconds=150)
            if head.poll() is None:
                processes.until(lambda: _listens(DASHBOARD_PORT) and _listens(_AGENT_PORT), "Ray's Jobs API")
                yield Ray(processes)
                return
            assert tries_left, processes.log("ray")


def _start(processes, version):
    confined = confined_environment(str(processes.dir), version)
    env = {k: v for k, v in confined.items() if not k.startswith(("TASKYARD_", "PIP_", "PYTHON", "CUDA_"))}
    env |= {"PATH": f"{_VENV}/bin:/usr/bin:/bin", "TMPDIR": str(processes.dir), "PYTHONUNBUFFERED": "1"}
    env |= {"PIP_NO_INDEX": "1", "PIP_COMPILE": "0", "PIP_FIND_LINKS": str(INSTALLED / "wheels")}
    program = _VENV / "bin" / "ray"
    subprocess.run([program, *MAKE_TOKEN], env=env, check=True, capture_output=True)
    sizes = ["--num-cpus=2", "--num-gpus=2", "--object-store-memory=100000000"]
    return processes.start("ray", [program, *START_HEAD, *sizes], env)


def _has_settled(processes, head):
    return head.poll() is not None or "will now block" in processes.log("ray")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
