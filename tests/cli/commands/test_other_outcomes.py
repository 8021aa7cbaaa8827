"""Commands that change workers, contexts, tokens, logins and the server report only what they did."""

import subprocess
import sys

import psutil
import pytest

from tests.rig import until
from tests.web.browsing import Web

DEPLOY = "import taskyard; taskyard.Client().deploy(taskyard.context()(lambda: 1)(), detach=True)"


def check(rig, table):
    """Run each row's command in turn, and compare its exit status and its message."""
    for command, status, words in table:
        assert words in rig.cli(*command.split(), status=status).stderr, command


@pytest.mark.slow
def test_workers_and_contexts(yard):
    subprocess.run([sys.executable, "-c", DEPLOY], env=yard.env, check=True)
    table = [
        ("drain w", 0, "takes no new work"),
        ("drain nobody", 1, "no machine or worker named"),
        ("forget w", 1, "alive and attached"),
        ("config set exclude_workers w", 0, "is now w"),
        ("resume w", 0, "takes no work while the setting exclude_workers names it"),
        ("update 1 --time 1h", 2, "is or uses a context"),
        ("retry 1", 0, "nothing to retry"),
        ("requeue 1", 1, "cannot be requeued"),
        ("prune 1", 1, "still open"),
        ("contexts --undeploy 1", 0, "undeployed 1 replica"),
        ("contexts --undeploy 1", 0, "nothing to undeploy"),
        ("cancel 1", 0, "loaded again if a call needs it"),
    ]
    check(yard, table)


def test_a_worker_that_is_exiting_cannot_be_resumed(yard):
    yard.client.config(kill_grace="1h")
    job = yard.submit(["sh", "-c", "trap '' TERM; echo up; exec sleep 999"])
    until(job.logs)
    psutil.Process(yard.worker().pid).terminate()
    until(lambda: yard.worker().state == "draining")
    check(yard, [("resume w", 1, "was told to exit")])


@pytest.mark.slow
def test_tokens_logins_and_the_server(site):
    admin = site.user("ada", role="admin")
    table = [
        ("token create ada", 1, "already a token"),
        ("token revoke nobody", 1, "no token named"),
        ("server backup copy.db", 0, "on the server's host"),
        ("server backup copy.db", 2, "File exists"),
        ("server stop", 0, "acts only on the local server"),
        ("logout", 0, "logged out"),
        ("logout", 0, "not logged in"),
    ]
    check(admin, table)
    assert "TASKYARD_SERVER is set" in admin.cli("logout", env={"TASKYARD_SERVER": admin.join}).stderr
    assert site.client.status().running


def test_the_pages_report_a_pending_cancel_and_a_retry_that_runs_nothing(yard):
    web = Web(yard)
    headers = {"Cookie": web.cookie(), "Origin": web.origin}

    def page_after(action, job):
        return web.ask(web.ask(f"/jobs/{job}/{action}", "POST", **headers).headers["Location"], **headers).text

    skipped = yard.submit(["true"], after=yard.submit(["false"]))
    skipped.wait()
    assert "Retry what failed" in web.ask(f"/jobs/{skipped}/retry", **headers).text
    assert "Nothing to retry" in page_after("retry", skipped)

    yard.wait_for(job := yard.submit(["sleep", 999]), "running")
    psutil.Process(yard.agent_pid(yard.worker().pid)).suspend()
    yard.client.config(unreachable_after="1s")
    until(lambda: yard.worker().state == "unreachable")
    page = page_after("cancel", job)
    assert "Cancelled 1" not in page and page.count("because worker w does not answer") == 1
