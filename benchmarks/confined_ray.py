"""How the benchmarks and the tests start Ray, so that it speaks to nobody.

Left to itself, Ray asks cloud metadata addresses, sends a usage report even when reports are off, and looks up a route
to a public address. The home and the variables below stop that, and its network namespace has no way out in any case.
Ray Serve adds tags to that report. Its other contacts, Prometheus and tracing, need `RAY_` variables, which are unset.
Read Ray's source for all of these before moving its pin.
"""

import os
import socket
from pathlib import Path

import psutil

from benchmarks.measuring import expect

DASHBOARD_PORT = 8265
MAKE_TOKEN = ["get-auth-token", "--generate"]
START_HEAD = [
    *("start", "--head", "--block", "--disable-usage-stats"),
    *("--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1"),
]


def confined_environment(home: str, ray_version: str) -> dict[str, str]:
    """For every process that runs or imports Ray. `home` is a new folder with a short path, since sockets lie in it."""
    expect(ray_version.split(".")[:2], ["2", "61"], "Ray's version")
    addresses = psutil.net_if_addrs()
    connected = [
        name for name in addresses if any(a.family in (socket.AF_INET, socket.AF_INET6) for a in addresses[name])
    ]
    expect(connected, ["lo"], "Ray was not started outside a network namespace. The interfaces with an address")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": home,
    }
