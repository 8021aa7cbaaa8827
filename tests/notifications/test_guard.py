"""Which targets ordinary users may name. Every target that could be contacted here is a mock receiver."""

import os
import shutil
import subprocess
import sys

import pytest

import taskyard
from taskyard.model.notifications import targets
from taskyard.model.notifications.targets import Reach
from tests.notifications.receivers import Webhook
from tests.rig import needs, until


def finished(user, **options):
    """Submit a job and cancel it, which ends it without a worker."""
    job = user.submit(["true"], **options)
    job.cancel()
    return job


def outcomes(job):
    """Wait until each of the job's messages has been tried, and return their states and errors."""
    until(lambda: all(each.tries for each in job.show().notifications), "its messages to be tried")
    return [(each.state, each.error) for each in job.show().notifications]


def test_a_user_names_only_what_the_setting_allows_and_the_owner_anything(site, hook):
    alice, bob = site.user("alice"), site.user("bob")
    for refused in (
        lambda: alice.submit(["true"], notify=hook.url),
        lambda: alice.client.set_default_notification(hook.url),
    ):
        with pytest.raises(taskyard.TaskyardError, match="you may not send notifications"):
            refused()
    assert alice.client.jobs() == []
    assert outcomes(finished(site.rig, notify=hook.url)) == [("delivered", None)]

    site.client.config(notify_allowed=hook.url)
    alice.client.set_default_notification(f"{hook.url}/alice")
    assert outcomes(job := finished(alice)) == [("delivered", None)]
    assert bob.client.show(job.id).notifications == bob.client.notifications().targets == []
    assert finished(bob).show().notifications == []

    site.client.config(notify_allowed=None)
    assert outcomes(finished(alice)) == [("failed", "the setting notify_allowed no longer allows it")]
    assert [path for path, _ in hook.requests] == ["/hook", "/hook/alice"]


def test_a_wildcard_reaches_no_private_address_however_it_is_written(site, hook):
    alice = site.user("alice")
    site.client.config(notify_allowed=f"http://*:{hook.port}")
    hosts = ["127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"]
    job = finished(alice, notify=[f"http://{host}:{hook.port}/hook" for host in hosts])
    assert outcomes(job) == [("failed", "it leads to a private address that notify_allowed does not name")] * 5
    assert hook.requests == []


@pytest.mark.slow
def test_a_redirect_leads_nowhere_else(site, hook):
    alice = site.user("alice")
    with Webhook() as inner:
        hook.status, hook.redirect_to = lambda: 307, inner.url
        allowed = [hook.url, f"json://{hook.address}/hook"]
        site.client.config(notify_allowed=allowed)
        (webhook, apprise) = outcomes(finished(alice, notify=allowed))
        assert webhook == ("retrying", "it answered with HTTP status 307") and apprise[1]
        assert len(hook.requests) >= 2 and inner.requests == []


IN_A_NAMESPACE = """
import subprocess, asyncio
from taskyard.model.notifications.targets import Reach
from taskyard.server.notifications import courier
from taskyard.server.notifications.orders import Order
from tests.notifications.receivers import Webhook

for command in ("link set lo up", "route add local 203.0.114.1 dev lo", "address add 203.0.114.2/32 dev lo"):
    subprocess.run(["ip", *command.split()], check=True)
for address in ("203.0.114.1", "203.0.114.2"):
    with Webhook(address) as hook:
        asyncio.run(courier._send(Order(hook.url, Reach(), ["{}"])))
        print(len(hook.requests))
"""


def test_a_wildcard_reaches_a_public_address_unless_it_is_the_servers_own(pytestconfig):
    """Both addresses are those of mock receivers, in a network namespace that leads nowhere."""
    needs(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
    command = ["unshare", "--net", sys.executable, "-c", IN_A_NAMESPACE]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split() == ["1", "0"]


@pytest.mark.parametrize(
    ("entry", "target", "reach"),
    [
        ("https://a.invalid/hooks", "https://A.invalid/hooks/1?k=v", Reach("a.invalid", (443,))),
        ("https://a.invalid/hooks", "https://a.invalid/hooks-admin", None),
        ("https://a.invalid/hooks", "https://a.invalid/hooks/../admin", None),
        ("https://a.invalid/hooks", "https://a.invalid/hooks/%2E%2e/admin", None),
        ("https://a.invalid", "https://a.invalid.b.invalid/", None),
        ("https://a.invalid", "https://a.invalid@b.invalid/", None),
        ("https://a.invalid", "https://a.invalid:8443/", None),
        ("https://a.invalid", "http://a.invalid/", None),
        ("https://*.a.invalid", "https://b.a.invalid/x", Reach()),
        ("https://*.a.invalid", "https://ba.invalid/x", None),
        ("json://", "json://a.invalid/x", Reach()),
        ("json://", "json://a.invalid/x?method=put", None),
        ("json://a.invalid:81?method=put", "json://a.invalid:81/x?method=put", Reach("a.invalid", (81,))),
    ],
)
def test_an_entry_admits_only_what_begins_with_it(entry, target, reach):
    """This compares text, and contacts nothing."""
    assert targets.reach_of(target, targets.read_allowed(entry)) == reach
