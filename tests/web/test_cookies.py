"""A browser sends its cookie to every port of a host, so the cookie must be useless to whoever gets it there."""

import os
import shutil
import socket
import subprocess

import pytest

from tests.access.site import Site
from tests.rig import needs
from tests.web.browsing import Web

NOBODY = 65534


def curl(*arguments, user=None):
    """The status and the cookie of the answer."""
    needs(shutil.which("curl"), "curl")
    command = ["curl", "-q", "--noproxy", "*", "-gksSo", "/dev/null", "-D", "-", *arguments]
    lines = subprocess.run(command, user=user, cwd="/", capture_output=True, text=True, check=True).stdout.splitlines()
    cookies = [line.split()[1].rstrip(";") for line in lines if line.lower().startswith("set-cookie")]
    return int(lines[0].split()[1]), next(iter(cookies), None)


def log_in(site, host="127.0.0.1"):
    """The address of the pages, and the cookie of a new login."""
    origin = f"https://{host}:{site.client.identity().addresses[0].rpartition(':')[2]}"
    form = ("--data-urlencode", f"secret={site.token('alice')}", "-H", f"Origin: {origin}")
    return origin, curl(f"{origin}/login", *form)[1]


def test_a_cookie_is_useless_from_another_address(site):
    origin, cookie = log_in(site)
    elsewhere = ("-b", cookie, "--interface", "127.0.0.2", "-H", "X-Forwarded-For: 127.0.0.1")
    assert curl(origin, *elsewhere)[0] == 401
    assert curl(f"{origin}/logout", "-X", "POST", "-H", f"Origin: {origin}", *elsewhere)[0] == 401
    assert curl(origin, "-b", cookie)[0] == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_a_cookie_is_useless_from_another_account(rig, host):
    needs(os.geteuid() == 0, "root")
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6")
    origin, cookie = log_in(Site(rig).start(listen=f"{host}:0"), host)
    assert [curl(origin, "-b", cookie, user=user)[0] for user in (NOBODY, 0)] == [401, 200]


def test_the_cookie_of_taskyard_web_is_useless_from_another_address(rig):
    web = Web(rig.start(worker=False))
    cookie = web.cookie()
    assert [curl(web.origin, "-b", cookie, "--interface", each)[0] for each in ("127.0.0.2", "127.0.0.1")] == [401, 200]
