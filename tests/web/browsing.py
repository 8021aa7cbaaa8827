"""`taskyard web` as a process, and Debian's Chromium to look at it with."""

import shutil
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.rig import PATIENCE_SECONDS, needs

# Without these, Chromium calls its makers at every start.
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
# What htmx logs when a search takes the place of a request that is under way. A request that fails logs more.
_OVERTAKEN = ("htmx:afterRequest", "htmx:sendAbort")
expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread meanwhile, so no test that has its own may come in between."""
    needs(path := shutil.which("chromium"), "chromium")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=_FLAGS)) as made,
    ):
        yield made


@contextmanager
def new_tab(browser, **options):
    """Its `errors` are those of its console, and any request that leaves the origin of its page."""
    with closing(browser.new_context(ignore_https_errors=True, **options)) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        tab = context.new_page()
        tab.errors = []

        def check(request):
            if not request.is_navigation_request() and urlsplit(request.url)[:2] != urlsplit(tab.url)[:2]:
                tab.errors.append(f"{tab.url} asked for {request.url}")

        def hear(message):
            if message.type in ("error", "warning") and not message.text.startswith(_OVERTAKEN):
                tab.errors.append(message.text)

        tab.on("console", hear)
        tab.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.on("request", check)
        yield tab


class Web:
    def __init__(self, rig, *arguments, env=None):
        with open(rig.dir.parent / "web.log", "ab") as log:
            env = dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "") | (env or {})
            self.process = rig.spawn("web", *arguments, stdout=subprocess.PIPE, stderr=log, text=True, env=env)
        self.link = self.process.stdout.readline().strip()
        assert self.link, rig.logs()
        self.port, self.secret = urlsplit(self.link).port, self.link.partition("secret=")[2].partition("&")[0]
        self.origin = f"http://127.0.0.1:{self.port}"

    def ask(self, path, method="GET", body=None, **headers):
        """With no cookie, unless one is given. The answer has its body as `text`."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request(method, path, body, {name.replace("_", "-"): text for name, text in headers.items()})
            answer = connection.getresponse()
            answer.text = answer.read().decode("latin-1")
            return answer

    def cookie(self, **headers):
        return self.ask(self.link.removeprefix(self.origin), **headers).headers["Set-Cookie"].partition(";")[0]


def open_page(tab, rig, path):
    tab.goto(f"{rig.web.link}&next={path}")
    tab.evaluate("window.neverReloaded = true")


def confirm(tab, button, answer):
    tab.get_by_role("button", name=button, exact=True).click()
    tab.get_by_role("dialog").get_by_role("button", name=answer).click()


def await_dialog(tab):
    expect(tab.get_by_role("link", name="Go back")).to_be_focused()
    expect(tab.locator("#dialog.htmx-settling")).to_have_count(0)  # htmx sets the focus again as it settles
