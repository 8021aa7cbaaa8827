"""The docs against the product: their examples run, their reference is current, and their links lead somewhere."""

import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing

import pytest

from scripts import reference
from taskyard.model.reasons import Code
from taskyard.model.states import State
from tests.machines import Cable, Machine
from tests.rig import needs
from tests.slurm.lab import Lab
from tests.transcripts import RECORDING, ROOT, Session, Shell, matches

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
QUICKSTART = "docs/getting-started/quickstart.md"  # the only page that begins with no server
TESTED_ELSEWHERE = (
    "docs/guides/ssh-machines.md",
    "docs/guides/jupyter.md",
    "docs/guides/serve-a-model.md",
    "docs/guides/gpu-box.md",
    "docs/administration/chores.md",
    "docs/guides/ray-notebook.md",
    "docs/guides/slurm-files.md",
)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language, changes=()):
    """`changes` maps text that the page must have to what takes its place."""
    text = read(page)
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def examples(page, language):
    return "".join(blocks(page, language))


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    names = (str(page.relative_to(ROOT)) for page in PAGES)
    return [name for name in names if name not in TESTED_ELSEWHERE and any(blocks(name, each) for each in languages)]


@pytest.fixture
def shell(rig):
    """A new user's shell. Output is recorded on a made-up machine, so that the docs name no real one."""
    with ExitStack() as stack:
        if RECORDING:
            box = stack.enter_context(closing(Machine("box")))
            Cable(box, stack.enter_context(closing(Machine("box2"))), 2)  # gives it an address for join strings
            del box.alice.env["TASKYARD_HOME"]
            yield Shell.of(box.alice)
        else:
            env = Lab(rig).env | {"CUDA_VISIBLE_DEVICES": ""}  # no example can reach a real Slurm

            def start(command, **pipes):
                process = stack.enter_context(subprocess.Popen(command, cwd=rig.dir, env=env, **pipes))
                stack.callback(process.kill)
                return process

            yield Shell(start)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("console", "sh"))
def test_a_pages_commands_print_what_it_shows(shell, page):
    needs("curl " not in examples(page, "sh") or shutil.which("curl"), "curl")
    session = Session(page)
    if page != QUICKSTART:
        shell.run("taskyard server start; until taskyard workers | grep -q ready; do sleep 0.05; done")
    for step in session.steps:
        on_loopback = step.command.replace("0.0.0.0:7477", "127.0.0.1:0")  # unless on the made-up machine
        session.perform(step, shell, None if RECORDING else on_loopback)
    session.save()


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_python_prints_what_it_shows(rig, page):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 150}
    done = subprocess.run([sys.executable, "-c", examples(page, "python")], cwd=rig.dir, env=rig.env, **options)
    assert (done.returncode, done.stdout) == (0, examples(page, "text")), done.stderr


def test_only_values_that_vary_may_differ_from_what_is_shown():
    shown = "1  running  alice  3s  1.5G\n...\nExpected start: 18:58:45\n"
    printed = "1 running alice 1m20s 900M\nany text\nExpected start: 07:00:01\n"
    assert matches(shown, printed)
    assert not matches(shown, printed.replace("running", "waiting"))
    assert not matches(shown, printed.replace("1 running", "2 running"))
    assert not matches(shown, printed + "more\n")


@pytest.mark.parametrize(
    ("page", "part"),
    [
        ("commands", "commands"),
        ("settings", "settings"),
        ("http-api", "routes"),
        ("limits", "limits"),
        ("slurm", "slurm"),
    ],
)
def test_the_reference_is_current(page, part):
    assert f"\n\n{reference.PARTS[part]()}\n\n<!-- end -->" in read(f"docs/reference/{page}.md"), "run `make docs`"


@pytest.mark.parametrize(("page", "names"), [("docs/reference/reasons.md", Code), ("docs/concepts/jobs.md", State)])
def test_every_reason_and_state_is_explained(page, names):
    assert [name for name in names if f"\n| `{name}` |" not in read(page)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_the_source_files_that_a_page_names_exist(page):
    files = [
        path.as_posix()
        for folder in ("src", "tests", "benchmarks", "scripts", "examples")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", prose(page))
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in files)] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/development/*.md")), ids=lambda page: page.name)
def test_the_paths_in_the_pages_for_developers_exist(page):
    """A path starts at the package or at the repository's root, and may also stand in a sketch's comment."""
    roots = (ROOT / "src/taskyard", ROOT)
    files = re.findall(r"(?<![\w/.-])\w+/[\w/]+\.py\b", read(page))
    folders = re.findall(r"`(?!build/|terms/)(\w+/(?:\w+/)*)`", read(page))  # those two are made at run time
    assert [path for path in files + folders if not any((root / path).exists() for root in roots)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in read("README.md")] == []


def test_the_sites_menu_lists_every_page():
    sections = tomllib.loads(read("zensical.toml"))["project"]["nav"]
    listed = [page for section in sections for pages in section.values() for page in pages]
    assert sorted(listed) == sorted(["changelog.md", *(str(page.relative_to(ROOT / "docs")) for page in PAGES[2:])])
