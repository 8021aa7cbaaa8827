"""What people do with the pages, in Chromium, against a real server and worker."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import pytest
from playwright.sync_api import expect

from tests.rig import until
from tests.web.browsing import Web, await_dialog, confirm, new_tab, open_page

pytestmark = pytest.mark.slow
MARKUP = "\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}`<i>`"


def after(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


@contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_the_link_logs_in_and_leaves_no_secret_behind(tab, shared):
    assert tab.goto(f"{shared.web.origin}/jobs").status == 401
    expect(tab.locator("main")).to_contain_text("Open the link")
    tab.errors.clear()
    tab.goto(shared.web.link)
    expect(tab).to_have_url(f"{shared.web.origin}/")
    expect(tab.locator("#worker-w")).to_contain_text("0 of 2")
    assert tab.evaluate("document.cookie") == ""
    assert shared.web.secret not in tab.content() + str(tab.context.cookies())


def test_a_job_is_seen_to_wait_run_print_and_finish_without_a_reload(tab, shared):
    blocker = shared.submit(["sleep", "600"], cpus=2)
    job = shared.submit(
        shell=f"echo one; {after('more')}; printf '10%%\\r\\033[32m99%%\\033[0m\\n' >&2; {after('end')}; exit 3"
    )
    open_page(tab, shared, f"/jobs/{job}")
    expect(tab.locator("#state")).to_have_text("waiting")
    expect(tab.locator("#why")).to_contain_text(job.why().reasons[0].message, ignore_case=True)
    blocker.cancel()
    expect(tab.locator("#output span")).to_have_text(["one"])
    expect(tab.locator("#why")).to_have_count(0)
    (shared.dir / "more").touch()
    expect(tab.locator("#output .stderr")).to_have_text("99%")
    expect(tab.locator("#state")).to_have_text("running")
    (shared.dir / "end").touch()
    expect(tab.locator("#state")).to_have_text("failed")
    expect(tab).to_have_title(re.compile("failed"))
    expect(tab.locator(".note.bad")).to_have_text("Exit status 3, on w.")
    tab.get_by_role("button", name="Retry").click()
    expect(tab.get_by_role("dialog")).to_contain_text(f"Retry job {job}?")
    assert tab.evaluate("window.neverReloaded")


def test_output_follows_its_end_unless_it_is_scrolled_back(tab, shared):
    job = shared.submit(shell=f"seq 1000; {after('rest')}; echo last")
    until(lambda: job.logs().endswith(b"1000\n"))
    open_page(tab, shared, f"/jobs/{job}")
    lines = tab.locator("#output span")
    expect(lines.last).to_be_in_viewport()
    lines.first.scroll_into_view_if_needed()
    (shared.dir / "rest").touch()
    expect(tab.locator("#state")).to_have_text("succeeded")
    assert (lines.first.inner_text(), lines.count()) == ("801\n", 200)
    tab.evaluate("document.getElementById('output').scrollTop = 0")
    expect(lines.last).to_have_text("last")
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == job.logs()


def test_cancel_and_retry_ask_first(tab, shared):
    job = shared.submit(shell='[ "$TASKYARD_ATTEMPT" = 2 ] || sleep 600')
    shared.wait_for(job, "running")
    open_page(tab, shared, f"/jobs/{job}")
    tab.get_by_role("button", name="Cancel").click()
    expect(tab.get_by_role("dialog")).to_contain_text(f"Cancel job {job}?")
    tab.get_by_role("link", name="Go back").click()
    expect(tab.get_by_role("dialog")).to_be_hidden()
    assert job.state == "running"

    confirm(tab, "Cancel", "Cancel job")
    expect(tab.get_by_role("status")).to_have_text("Cancelled 1 task.")
    expect(tab.locator("#state")).to_have_text("cancelled")
    tab.get_by_role("button", name="Retry").click()
    await_dialog(tab)
    tab.get_by_label("Memory").fill("1G")
    tab.get_by_role("button", name="Retry job").click()
    expect(tab.locator("#state")).to_have_text("succeeded")
    expect(tab.locator("#tasks .timeline rect")).to_have_class(["cancelled", "succeeded"])
    expect(tab.locator("#details")).to_contain_text("1G of memory")


def test_drain_hold_and_release_work_without_script(browser, shared):
    with new_tab(browser, java_script_enabled=False) as tab:

        def carry_out(button, answer):
            tab.get_by_role("button", name=button).click()
            tab.get_by_role("button", name=answer).click()
            expect(tab.get_by_role("status")).to_be_visible()

        tab.goto(shared.web.link)
        carry_out("Drain w", "Drain worker")
        assert shared.worker().state == "drained"
        tab.goto(f"{shared.web.origin}/jobs/{(job := shared.submit(['true']))}")
        carry_out("Hold", "Hold job")
        assert job.state == "held"
        carry_out("Release", "Release job")
        tab.goto(shared.web.origin)
        carry_out("Resume w", "Resume worker")
        assert job.wait() == "succeeded"


def test_jobs_are_searched_paged_and_controlled_by_keyboard_at_addresses_that_can_be_shared(tab, shared):
    jobs = [shared.submit(["true"], name=f"Needle-{n}", hold=True) for n in range(52)]
    shared.submit(["true"], name="hay", hold=True)
    open_page(tab, shared, "/jobs")
    tab.keyboard.press("/")
    tab.keyboard.type("needle")
    expect(tab).to_have_url(f"{shared.web.origin}/jobs?q=needle")
    expect(tab.locator("tbody .name").first).to_have_text("Needle-51")
    shared.submit(["true"], name="late needle", hold=True)
    expect(tab.locator("tbody .name").first).to_have_text("late needle")
    expect(tab.get_by_role("searchbox")).to_be_focused()
    tab.get_by_role("link", name="Older").press("Enter")
    expect(tab).to_have_url(re.compile("before="))
    tab.goto(tab.url)
    expect(tab.locator("tbody .name")).to_have_text(["Needle-2", "Needle-1", "Needle-0"])

    tab.get_by_role("link", name="Needle-0").press("Enter")
    expect(tab).to_have_url(f"{shared.web.origin}/jobs/{jobs[0]}")
    tab.wait_for_load_state()
    tab.get_by_role("button", name="Cancel").press("Enter")
    await_dialog(tab)
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    assert jobs[0].wait(60) == "cancelled"


def test_markup_stays_text(tab, shared):
    shared.add_worker("odd", "--cpus", 1, "--gpus", "none", "--label", f"k={MARKUP}", "--host", MARKUP)
    script = 'printf "%s\\n\\377\\n" "$0"; exit 1'
    ran = shared.submit(["sh", "-c", script, "{}"], each=[MARKUP, "\x1b[2J\udcff"], name=MARKUP, labels={"k": MARKUP})
    waits = shared.submit(["echo", MARKUP], name=MARKUP, labels={"other": MARKUP})
    ran.wait()
    shared.client.drain("odd")
    tab.on("dialog", lambda dialog: tab.errors.append(dialog.message))
    tab.goto(shared.web.link)
    places = {
        "/": ["#worker-odd .tag", f"#job-{waits}"],
        "/jobs": [f"#job-{ran}"],
        f"/jobs/{ran}": ["h1", "#failures", "#output", "#tasks", "#details"],
        f"/jobs/{ran}.0": ["#output", "#details"],
        f"/jobs/{ran}/retry": ["#question"],
        f"/jobs/{waits}": ["#why", "#details"],
    }
    for path, selectors in places.items():
        tab.goto(shared.web.origin + path)
        for selector in selectors:
            expect(tab.locator(selector)).to_contain_text(
                "<img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"
            )
        assert tab.locator("main :is(img, script, i)").count() == 0
    tab.goto(f"{shared.web.origin}/jobs/{ran}.1")
    expect(tab.locator("#details")).to_contain_text(r"\x1b[2J\xff")
    tab.goto(f"{shared.web.origin}/jobs")
    tab.get_by_role("searchbox").fill(MARKUP)
    expect(tab).to_have_url(re.compile("q="))  # there may be only these two jobs
    expect(tab.locator("tbody tr")).to_have_count(2)
    tab.reload()
    expect(tab.get_by_role("searchbox")).to_have_value(MARKUP)


@pytest.mark.parametrize("host", ["127.0.0.1", "elsewhere.test"])
def test_a_page_of_another_origin_changes_and_reads_nothing(tab, shared, host):
    """The first is on another port of the same host, so the browser does send the cookie."""
    job = shared.submit(["true"], hold=True)
    target = f"{shared.web.origin}/jobs/{job}"

    class Elsewhere(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            page = f'<form method="post" action="{target}/cancel"><button>Win</button></form><iframe src="{target}">'
            self.wfile.write(page.encode())

    tab.goto(shared.web.link)
    with serving(Elsewhere) as port:
        tab.goto(f"http://{host}:{port}/")
    assert "held" not in tab.frames[1].content()
    fetch = "([url, options]) => fetch(url, {credentials: 'include', ...options}).then(a => a.text(), () => '')"
    assert tab.evaluate(fetch, [target, {}]) == ""
    tab.evaluate(fetch, [f"{target}/cancel", {"method": "POST", "mode": "no-cors"}])
    tab.get_by_role("button", name="Win").click()
    expect(tab.locator("h1")).to_have_text("Not allowed")
    assert job.state == "held"
    tab.errors.clear()


def test_under_another_host_name_even_the_link_is_refused(tab, shared):
    assert tab.goto(shared.web.link.replace("127.0.0.1", "rebound.test")).status == 403
    assert tab.context.cookies() == []
    tab.errors.clear()


def test_it_works_through_a_tunnel_on_another_port(tab, shared):
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", shared.web.port)) as far:
                threading.Thread(target=copy, args=[self.request, far], daemon=True).start()
                copy(far, self.request)

    job = shared.submit(["true"], hold=True)
    with serving(Tunnel) as port:
        tab.goto(f"http://localhost:{port}/login?secret={shared.web.secret}&next=/jobs/{job}")
        confirm(tab, "Release", "Release job")
        expect(tab.locator("#state")).to_have_text("succeeded")
        expect(tab).to_have_url(f"http://localhost:{port}/jobs/{job}")
        tab.close()


def test_a_page_says_when_its_server_is_away_and_does_not_start_it(tab, rig):
    rig.start(worker=False)
    tab.goto(Web(rig).link)
    rig.cli("server", "stop")
    expect(tab.get_by_role("alert")).to_contain_text("not updating. No server answers")
    assert rig.server_pid is None
    rig.start(worker=False).submit(["true"], name="afterwards")
    expect(tab.locator("#job-1")).to_contain_text("afterwards")
    expect(tab.get_by_role("alert")).to_be_hidden()
    tab.errors.clear()


def test_a_listening_server_serves_the_pages_to_whoever_has_a_token(tab, site):
    alice, bob = site.user("alice"), site.user("bob")
    hers, his = alice.submit(["echo", "her secret"], hold=True), bob.submit(["echo", "his own"], hold=True)
    origin = f"https://{alice.client.endpoint.addresses[0]}"
    tab.goto(f"{origin}/jobs/{hers}")
    tab.get_by_label("Join string").fill(bob.join[:-1])
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("Give the whole join string")
    tab.get_by_label("Join string").fill(bob.join)
    tab.errors.clear()
    tab.keyboard.press("Enter")
    expect(tab.locator("#printed")).to_contain_text("Only alice and admins")
    assert "her secret" not in tab.content()
    expect(tab.locator("main button")).to_have_count(0)
    tab.goto(f"{origin}/jobs/{his}")
    expect(tab.locator("#details")).to_contain_text("his own")
    confirm(tab, "Cancel", "Cancel job")
    expect(tab.locator("#state")).to_have_text("cancelled")
    (cookie,) = tab.context.cookies()
    assert (cookie["secure"], cookie["httpOnly"], bob.token in cookie["value"]) == (True, True, False)
    assert tab.errors == []

    site.client.revoke_token("bob")
    expect(tab.locator("h1")).to_have_text("Log in")
    tab.errors.clear()
