"""Every page of a made-up cluster, on a desk and on a phone."""

import pytest
from playwright.sync_api import expect

from tests.web.browsing import new_tab
from tests.web.scene import BUSY, EMPTY, LOOKS, staged

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("scene")) as made:
        made.empty = [made.web.ask(path, Cookie=made.web.cookie()).text for path in EMPTY.values()]
        made.fill()
        yield made


def test_an_empty_page_says_what_would_fill_it(scene):
    overview, jobs, usage = scene.empty
    assert "taskyard worker" in overview
    assert "taskyard run -- echo hello" in jobs
    assert "Nothing has run" in usage


@pytest.mark.parametrize(("size", "scheme"), [("wide", "light"), ("narrow", "dark")])
def test_every_page_fits_its_window_and_follows_the_colour_scheme(browser, scene, size, scheme):
    with new_tab(browser, viewport=LOOKS[size], color_scheme=scheme) as tab:
        tab.goto(scene.web.link)
        for path in BUSY.values():
            assert tab.goto(scene.web.origin + path).status == 200
            assert tab.evaluate("document.documentElement.scrollWidth") <= LOOKS[size]["width"], path
            red = tab.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
            assert (red < 128) == (scheme == "dark")
        assert tab.errors == []


def test_the_overview_says_who_holds_each_gpu_and_how_queues_stand(tab, scene):
    tab.goto(scene.web.link)
    expect(tab.locator(".tile").first).to_contain_text("4 free")
    expect(tab.locator("#worker-box-2 .gpu")).to_contain_text(["ben job 5", "ben job 5", "ben job 7", "free"])
    expect(tab.locator("#worker-box-3 .gpu").first).to_contain_text("cleo job 6 · 50%")
    expect(tab.locator(".rows li", has_text="vision")).to_contain_text("50% used · share 50%")
    expect(tab.locator("#job-9")).to_contain_text("Too big")
    assert len(set(tab.locator(".chart polyline").first.get_attribute("points").replace(",", " ").split()[1::2])) > 5


def test_a_jobs_page_has_its_map_failures_and_timeline(tab, scene):
    tab.goto(f"{scene.web.link}&next=/jobs/3")
    expect(tab.locator("#progress h2")).to_have_text("180 of 300 tasks done")
    assert [tab.locator(f".map .{each}").count() for each in ("succeeded", "failed", "running")] == [175, 5, 24]
    expect(tab.locator("#failures li").first).to_contain_text("clips/day-00/take-16.wav")
    tab.get_by_role("link", name="24 running").click()
    expect(tab.locator("#tasks tbody tr").first).to_contain_text("3.180")
    expect(tab.locator("#tasks .timeline rect.running")).to_have_count(20)
    tab.get_by_role("link", name="Next").click()
    expect(tab.locator("#tasks tbody tr")).to_have_count(4)


def test_the_map_of_a_million_tasks_leads_to_any_one(tab, scene):
    tab.goto(f"{scene.web.link}&next=/jobs/10")
    for first_title in ("1–5000: 5,000 held", "995001–995020: 20 held", "999981: held"):  # noqa: RUF001
        expect(tab.locator(".map a").first).to_have_attribute("title", first_title)
        tab.locator(".map a").last.click()
    expect(tab).to_have_url(f"{scene.web.origin}/jobs/10.1000000")
    expect(tab.locator("#why")).to_contain_text("held until it is released")
