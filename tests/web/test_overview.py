"""What the overview says of machines, GPUs and waiting jobs, and that the command line says the same."""

import re

import pytest
from playwright.sync_api import expect

from taskyard.model.messages.wire_use import Figures
from tests.rig import kill, until
from tests.web.browsing import Web, confirm, new_tab, open_page
from tests.web.puppets import GIB
from tests.web.scene import LOOKS

pytestmark = pytest.mark.slow


def states_in(table):
    """The state in each row of the first table that `workers` prints."""
    return dict(re.findall(r"^(\S+) {2,}(\S+)", table.split("\n\n")[0], re.M)[1:])


def test_a_worker_shows_as_dead_drained_stopped_or_reconnecting(tab, rig):
    def shown(name, state):
        expect(tab.locator(f"#worker-{name} .badge")).to_have_text(state)
        assert states_in(rig.cli("workers").stdout)[name] == state

    rig.start(worker=False, max_memory_percent=100, unreachable_after="1h", lost_after="2h")
    killed, emptied = (rig.add_worker(name, "--cpus", 1, "--gpus", "none") for name in ("killed", "emptied"))
    rig.wait_for(job := rig.submit(["sleep", "600"], on="emptied"), "running")
    rig.web = Web(rig)
    kill(killed.pid)
    rig.client.drain("emptied")
    until(lambda: rig.worker("killed").state == "dead")
    open_page(tab, rig, "/")
    shown("killed", "dead")
    expect(tab.locator("#worker-emptied .badge")).to_have_text("draining")
    expect(tab.locator(".tile", has_text="CPUs")).to_contain_text("of 1 held")
    job.cancel()
    until(lambda: rig.worker("emptied").state == "drained")
    tab.reload()
    shown("emptied", "drained")
    emptied.terminate()
    until(lambda: rig.worker("emptied").state == "stopped")

    returned = rig.add_worker("killed", "--cpus", 1, "--gpus", "none")
    assert rig.worker("killed").state == "ready"
    rig.wait_for(rig.submit(["sleep", "600"]), "running")
    agent = next(each for each in rig.processes() if each.pid == rig.agent_pid(returned.pid))
    agent.suspend()
    tab.goto("about:blank")
    rig.cli("server", "restart")
    open_page(tab, rig, "/")
    shown("emptied", "stopped")
    expect(tab.locator("#worker-killed .badge")).to_have_text("reconnecting")
    assert "reconnecting" in rig.submit(["true"], on="killed").why().reasons[0].message
    confirm(tab, "Forget emptied", "Forget worker")
    expect(tab.locator("#worker-emptied")).to_have_count(0)
    rig.client.config(unreachable_after="1s")
    until(lambda: rig.worker("killed").state == "unreachable")


def test_partly_started_arrays_are_listed_with_their_reasons_and_the_longest_wait_first(tab, theatre):
    theatre.attach("box")
    first = theatre.submit({"running": 4, "waiting": 36}, array="1-40", max_running=4)
    second = theatre.submit({"running": 4, "waiting": 36}, array="1-40")
    others = [theatre.submit({"waiting": 1}, cpus=99) for _ in range(4)]
    open_page(tab, theatre, "/")
    expect(tab.locator(".tile", has_text="Tasks")).to_contain_text("76 waiting")
    rows = tab.locator("#waiting li")
    assert [row.get_attribute("id") for row in rows.all()] == [f"job-{job}" for job in [first, second, *others[:3]]]
    for row, job in zip(rows.all(), (first, second), strict=False):
        expect(row).to_contain_text("36 tasks")
        expect(row).to_contain_text(job.why().reasons[0].message, ignore_case=True)
    tab.get_by_role("link", name="See all 6 jobs").click()
    expect(tab.locator("main li")).to_have_count(6)
    open_page(tab, theatre, "/jobs")
    expect(tab.locator(f"#job-{first}")).to_contain_text("4 running, 36 wait: at its limit of running tasks")


def test_the_peak_is_the_same_in_every_period(tab, theatre):
    theatre.attach("huge", gpus=132)
    job = theatre.submit({"running": 1}, gpus=132)
    open_page(tab, theatre, "/")
    job.cancel()
    for hours in (1, 6, 24):
        tab.goto(f"{theatre.web.origin}/?hours={hours}")
        expect(tab.locator(".tile").first.locator("strong")).to_have_text("0")
        expect(tab.locator(".tile").first).to_contain_text("peak 132")


def test_a_worker_that_takes_nothing_says_why_and_has_no_free_gpus(tab, theatre):
    theatre.client.config(exclude_workers="barred", max_memory_percent=90)
    theatre.attach("barred", gpus=1)
    theatre.attach("full-disk", gpus=1, free_disk_bytes=2**20)
    theatre.attach("full-memory", gpus=1, memory_percent=97)
    theatre.attach("hers", theatre.site.user("alice").client, gpus=1, shared=False)
    theatre.attach("fine", gpus=1)
    open_page(tab, theatre, "/")
    printed = theatre.rig.cli("workers").stdout
    for name, state, words in [
        ("barred", "excluded", "exclude_workers names it"),
        ("full-disk", "low-disk", "1M of free disk"),
        ("full-memory", "low-memory", "97% of its machine's memory"),
        ("hers", "private", "only for alice"),
    ]:
        expect(tab.locator(f"#worker-{name} .badge")).to_have_text(state)
        expect(tab.locator(f"#worker-{name}")).to_contain_text(words)
        expect(tab.locator(f"#worker-{name} .gpu")).not_to_contain_text("free")
        assert states_in(printed)[name] == state and words in printed
    expect(tab.locator(".tile").first).to_contain_text("1 free")
    assert re.findall(r"^(\S+) .* free$", printed, re.M) == ["fine"]
    theatre.client.config(exclude_workers=None, max_memory_percent=100)


def test_a_shared_gpu_shows_its_total_and_every_holder(tab, theatre):
    theatre.attach("box", gpus=1)
    jobs = [theatre.submit({"running": 1}, gpus=share) for share in (0.1, 0.1, 0.1, 0.1, 0.5)]
    open_page(tab, theatre, "/")
    expect(tab.locator(".gpu")).to_contain_text("90% held by 5 jobs")
    expect(tab.locator(".gpu a").first).to_contain_text(f"job {jobs[-1]} · 50%")
    assert f"90% held by 5 jobs: job {jobs[-1]} " in theatre.rig.cli("workers").stdout
    tab.get_by_text("2 more").click()
    theatre.submit({"running": 1}, gpus=0.1)
    expect(tab.locator(".gpu")).to_contain_text("100% held by 6 jobs")
    expect(tab.locator(".gpu a:visible")).to_have_count(6)


def test_forty_machines_are_in_natural_order_can_be_filtered_and_keep_their_place(browser, theatre):
    for number in range(40, 0, -1):
        theatre.attach(f"node-{number}", gpus=1)
    theatre.submit({"running": 38}, array="1-38", gpus=1, avoid=["node-9", "node-33"])
    assert [each.name for each in theatre.client.workers()] == [f"node-{number}" for number in range(1, 41)]
    with new_tab(browser, viewport=LOOKS["narrow"]) as tab:
        open_page(tab, theatre, "/")
        expect(tab.locator(".machine h3")).to_have_text([f"node-{number}" for number in range(1, 25)])
        assert tab.locator("#queues").bounding_box()["y"] < LOOKS["narrow"]["height"]
        tab.get_by_role("link", name="2 free").click()
        expect(tab.locator(".machine h3")).to_have_text(["node-9", "node-33"])
        tab.get_by_role("link", name="All", exact=True).click()
        tab.get_by_role("link", name="Next").click()
        confirm(tab, "Drain node-36", "Drain worker")
        expect(tab.locator("#worker-node-36 .badge")).to_have_text("draining")
        expect(tab.locator("#worker-node-36")).to_be_in_viewport()
        expect(tab.get_by_role("status")).to_be_in_viewport()
        expect(tab).to_have_url(re.compile("skip=24"))
        tab.get_by_role("link", name="Need attention (1)").click()
        expect(tab.locator(".machine h3")).to_have_text(["node-36"])
        assert tab.errors == []


def test_live_use_is_shown_and_plotted_and_an_idle_gpu_is_flagged(tab, theatre):
    box = theatre.attach("box", gpus=2)
    job = theatre.submit({"running": 1}, gpus=1, cpus=4, mem="8G", name="sleeper")

    def is_recorded():
        box.measure(Figures(1.5, 2 * GIB, 0, GIB), {"0": 720})
        return theatre.client.use_history(job.id).points

    until(is_recorded)
    open_page(tab, theatre, "/")
    expect(tab.locator("#worker-box .meters")).to_contain_text("1.5 used · 4 of 8 held")
    expect(tab.locator(".gpu").first).to_contain_text("idle for 12m")
    expect(tab.locator("#idle")).to_contain_text("sleeper")
    for path, selector in (("/jobs", f"#job-{job}"), ("/usage", "tbody"), (f"/jobs/{job}", "h1")):
        tab.goto(theatre.web.origin + path)
        expect(tab.locator(selector)).to_contain_text("1 idle GPU")
    expect(tab.locator(".usage-note")).to_contain_text("idle")
    expect(tab.locator("#tasks .cpu")).to_have_text("1.5/4")
    for name, words, height in [("cpus", "1.5 recently, of 4", 62.5), ("mem_bytes", "2G recently, of 8G", 75)]:
        plot = tab.locator(f"#plot-{name}")
        expect(plot).to_contain_text(words)
        heights = [plot.locator(line).get_attribute("points").rpartition(",")[2] for line in (".used", ".asked")]
        assert list(map(float, heights)) == [height, 0]
    expect(tab.locator("#plot-gpu_percent")).to_contain_text("0% recently")


def test_services_are_listed(tab, theatre):
    theatre.client.start_service("notebook", ["true"], replicas="0-1")
    (service,) = theatre.client.services()
    open_page(tab, theatre, "/")
    expect(tab.locator("#services .badge")).to_have_text(service.state)
    expect(tab.locator("#services")).to_contain_text("taskyard forward notebook")
    tab.locator("#services").get_by_role("link").click()
    tab.get_by_role("button", name="Cancel").click()
    expect(tab.get_by_role("dialog")).to_contain_text("stops the service")
    tab.get_by_role("button", name="Cancel job").click()
    until(lambda: not theatre.client.services())


def test_a_listening_server_shows_the_login_form_and_then_the_page_that_was_asked_for(tab, theatre):
    bob = theatre.site.user("bob")
    origin = f"https://{bob.client.endpoint.addresses[0]}"
    assert tab.goto(f"{origin}/login?next=/jobs%3Fstate=failed").status == 200
    tab.get_by_label("Join string").fill(bob.join)
    tab.keyboard.press("Enter")
    expect(tab).to_have_url(f"{origin}/jobs?state=failed")
    for destination in ("", "?next=//elsewhere.test/.."):
        tab.goto(f"{origin}/login{destination}")
        assert tab.url == f"{origin}/"
    for path in ("/nothing", "/logout", "/jobs/"):
        assert tab.goto(origin + path).status == 404
        expect(tab.locator("h1")).to_have_text("Not found")
    assert "error" in tab.goto(f"{origin}/api/v1/nothing").json()
    tab.errors.clear()


def test_resume_is_not_offered_for_a_worker_that_its_pool_retires(tab, rig):
    rig.start(worker=False, max_memory_percent=100)
    rig.client.config(
        {f"pools.spare.{key}": value for key, value in {"provider": "local", "cpus": 1, "max": 1}.items()}
    )
    rig.wait_for(rig.submit(["sleep", "600"]), "running")
    rig.client.config({"pools.spare.cpus": 2})
    until(lambda: rig.worker().state == "draining")
    rig.web, name = Web(rig), rig.worker().name
    open_page(tab, rig, "/")
    expect(tab.locator(".machine")).to_contain_text("exits once it has none")
    expect(tab.locator(".machine button")).to_have_count(0)
    tab.goto(f"{rig.web.origin}/workers/{name}/resume")
    expect(tab.locator("#question")).to_contain_text("nothing to resume")
    expect(tab.locator("#question button")).to_have_count(0)
    assert "taskyard resume" not in rig.cli("workers").stdout + str(rig.submit(["true"], on=name).why())
