"""`taskyard web` under requests that a browser of its owner's would not make, and under bad input."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from msgspec.structs import replace

from taskyard.model.protocol import WORKER_PATH
from taskyard.model.resources import Gpu
from taskyard.web.app import PAGES
from tests.access.peers import hello, send, websocket
from tests.rig import needs, until
from tests.web.browsing import Web

NOBODY = 65534


def addresses(job):
    for method, path, _ in PAGES:
        yield method, path.format(id=job, name="w", action="cancel" if "{id}" in path else "drain")
    yield "GET", "/metrics"


def test_no_page_is_shown_and_nothing_is_done_for_the_wrong_request(shared):
    web, job = shared.web, shared.submit(["true"], name="telltale", hold=True)
    right = {"Cookie": web.cookie(), "Origin": web.origin}
    wrong = [
        (401, {"Origin": web.origin}),
        (401, right | {"Cookie": right["Cookie"][:-2]}),
        (401, {"Origin": web.origin, "Authorization": "Bearer "}),
        (403, right | {"Origin": f"http://127.0.0.1:{web.port + 1}"}),
        (403, right | {"Origin": "null"}),
        (403, right | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "iframe"}),
        (403, right | {"Host": f"rebound.test:{web.port}", "Origin": f"http://rebound.test:{web.port}"}),
        (403, right | {"Host": "localhost.rebound.test", "Origin": "http://localhost.rebound.test"}),
    ]
    for method, path in addresses(job):
        for status, headers in wrong + [(403, {"Cookie": right["Cookie"]})] * (method == "POST"):
            answer = web.ask(path, method, **headers)
            assert (answer.status, "telltale" in answer.text) == (status, False), (method, path, headers)
            assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
        assert method == "POST" or web.ask(path, **right).status == 200
    assert (job.state, shared.worker().state) == ("held", "ready")
    assert [web.ask(path, method, **right).status for method, path in addresses(job) if method == "POST"] == [303, 303]
    assert (job.state, shared.worker().state) == ("cancelled", "drained")


def test_a_link_from_another_site_opens_the_page(shared):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
    assert shared.web.ask("/jobs?utm_source=chat&state=", Cookie=shared.web.cookie(), **link).status == 200


def test_another_account_gets_nothing_even_with_the_cookie_or_the_link(shared):
    needs(os.geteuid() == 0 and shutil.which("curl"), "root and curl")
    web = shared.web

    def status(user, *arguments):
        command = ["curl", "-q", "--noproxy", "*", "-so", "/dev/null", "-w", "%{http_code}", *arguments]
        return subprocess.run(command, user=user, cwd="/", capture_output=True, text=True).stdout

    for arguments, accepted in (([web.link], "303"), (["-b", web.cookie(), web.origin], "200")):
        assert (status(0, *arguments), status(NOBODY, *arguments)) == (accepted, "403")


def test_the_link_that_a_browser_is_started_with_is_good_once(shared, tmp_path):
    (tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {shared.dir}/opened\n')
    (tmp_path / "browser").chmod(0o755)
    job = shared.submit(["true"], hold=True)
    web = Web(shared, "last", env={"BROWSER": str(tmp_path / "browser")})
    (opened,) = until(lambda: shared.lines("opened"))
    assert web.secret not in opened
    first, second = (web.ask(opened.removeprefix(web.origin)) for _ in range(2))
    assert (first.status, first.headers["Location"], second.status) == (303, f"/jobs/{job}", 401)
    assert {each.laddr.ip for each in psutil.Process(web.process.pid).net_connections()} == {"127.0.0.1"}
    assert web.ask("/", Cookie=shared.web.cookie()).status == 401
    web.process.send_signal(signal.SIGINT)
    assert web.process.wait() == 130


def test_logging_out_ends_the_session(shared):
    web, cookie = shared.web, shared.web.cookie()
    assert web.ask("/logout", "POST", Cookie=cookie, Origin=web.origin).status == 303
    assert web.ask("/", Cookie=cookie).status == 401


@pytest.mark.parametrize("wanted", ["//elsewhere.test", "/%5Celsewhere.test", "/%09/elsewhere.test", "http://a.test/"])
def test_a_login_never_leads_to_another_site(shared, wanted):
    location = shared.web.ask(f"/login?secret={shared.web.secret}&next={wanted}").headers["Location"]
    assert location[0] == "/" and location[1] not in "/\\\t"


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/jobs/999999", 404, "There is no job 999999"),
        ("/jobs/1-9", 404, "one job or one task"),
        ("/jobs/..%3Fenv=true", 400, "names no job"),
        ("/jobs/%ff%00", 400, "names no job"),
        ("/jobs/1/explode", 404, "no action"),
        ("/jobs?state=asleep", 400, "state cannot be"),
        ("/jobs?before=99999999999999999999999", 400, "before cannot be"),
        ("/jobs?q=%00%ff%25&user=%00", 200, "No job matches"),
        ("/jobs?q=%C2%B2", 200, "No job matches"),
        ("/jobs/last?start=9&stop=2&at=77", 200, "No task matches"),
        ("/?hours=0", 400, "hours cannot be"),
        ("/usage?since=5", 400, "has no unit"),
        ("/workers/nobody/drain", 404, "no worker named"),
        ("/static/..%2Fapp.py", 404, "no such"),
        ("/api/v1/jobs", 404, "no such page"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_so(shared, path, status, words):
    shared.submit(["true"], array="1-3", hold=True)
    answer = shared.web.ask(path, Cookie=shared.web.cookie())
    assert (answer.status, words in answer.text) == (status, True), answer.text


def test_a_bad_form_changes_nothing(shared):
    web, job = shared.web, shared.submit(["false"])
    job.wait()
    for body, status in (("mem=lots", 400), ("mem=" + "1" * 10_000, 413)):
        assert web.ask(f"/jobs/{job}/retry", "POST", body, Cookie=web.cookie(), Origin=web.origin).status == status
    assert len(job.show().tasks[0].attempts) == 1


def test_a_port_that_is_taken_is_one_line(shared):
    error = shared.cli("web", "--port", shared.web.port, status=1).stderr
    assert error == f"error: cannot use port {shared.web.port}: Address already in use. Give another --port.\n"


def test_the_overview_shows_pools_with_their_workers_and_what_they_lack(rig):
    rig.start(worker=False, max_memory_percent=100)
    rig.client.config({"pools.near.provider": "local", "pools.near.min": 1, "pools.near.max": 3, "pools.unset.max": 2})
    web = Web(rig)
    until(lambda: "0 busy, 1 idle" in web.ask("/", Cookie=web.cookie()).text)
    page = web.ask("/", Cookie=web.cookie()).text
    assert [words for words in ("1 of 3", "pool near", "config set pools.unset.provider") if words not in page] == []
    assert 'taskyard_pool_workers{pool="near"} 1.0' in web.ask("/metrics", Authorization=f"Bearer {web.secret}").text
    assert web.ask("/healthz").text == "ok\n"


def test_many_workers_are_paged_and_keep_their_places_when_drained(rig):
    rig.start(worker=False, unreachable_after="1h", lost_after="2h")
    web = Web(rig)
    with ExitStack() as stack:
        for number in range(30):
            send(stack.enter_context(websocket(rig.client.endpoint, WORKER_PATH)), hello(f"w{number:02}"))
        until(lambda: len(rig.client.workers()) == 30)
        rig.client.drain("w17")
        first, second = (web.ask(path, Cookie=web.cookie()).text for path in ("/", "/?skip=24"))
    assert 'href="/?skip=24#machines"' in first
    assert re.findall(r'id="worker-w(\d+)', first + second) == [f"{n:02}" for n in range(30)]


def test_workers_that_share_capacity_are_one_machine_with_each_gpu_once(rig):
    rig.start(worker=False, unreachable_after="1h", lost_after="2h")
    web, gpus = Web(rig), [Gpu(str(n), f"GPU-{n}", 2**30, "A100") for n in range(3)]
    with ExitStack() as stack:
        for name, own in (("ann", gpus[:2]), ("bob", gpus[1:])):
            offer = replace(hello(name).offer, capacity="box", gpus=tuple(own), resources={"disk.fast": 2000})
            send(stack.enter_context(websocket(rig.client.endpoint, WORKER_PATH)), hello(name, offer=offer))
        until(lambda: len(rig.client.workers()) == 2)
        rig.client.drain("ann")
        page = web.ask("/", Cookie=web.cookie()).text
    assert [page.count(each) for each in ("card machine", "disk.fast", "Resume ann", "Drain bob")] == [1] * 4
    assert re.findall(r"<b>(free|out of service)</b>", page) == ["out of service", "free", "free"]


def test_every_kind_of_job_has_a_page(yard):
    calls = "import taskyard\nwith taskyard.Executor() as pool: pool.submit(abs, 1); pool.submit(int, 'x')"
    subprocess.run([sys.executable, "-c", calls], env=yard.env, cwd=yard.dir, check=True)
    yard.submit(["no-such-program"], retries=0)
    yard.submit(["true"], after=["2"])
    yard.submit(["true"], output="none", total_cpus=2, parts=2)
    yard.submit(commands=["true", "head -c 3000000 /dev/zero"])
    yard.client.wait("1-5")
    web = Web(yard)
    pages = [web.ask(f"/jobs/{job}", Cookie=web.cookie()) for job in (1, 2, 3, 4, 5, 5.1)]
    words = ["for calls", "no-such-program", "skipped", "discarded", "one for each task", r"\x00"]
    assert [(page.status, each in page.text) for page, each in zip(pages, words, strict=True)] == [(200, True)] * 6
    assert len(pages[-1].text) < 50_000
    assert len(web.ask("/jobs/5/output", Cookie=web.cookie()).text) == 3_000_000
    yard.client.prune("0s")
    assert "was pruned" in web.ask("/jobs/5", Cookie=web.cookie()).text
