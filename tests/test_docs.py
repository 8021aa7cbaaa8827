"""The docs against the product: their examples run, their reference is current, and their links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import reference
from taskyard.model.reasons import Code
from taskyard.model.states import State
from tests.rig import needs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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


def run_examples(rig, page, language):
    program = {"sh": ["sh", "-exc"], "python": [sys.executable, "-c"]}[language]
    done = subprocess.run(
        [*program, examples(page, language)],
        cwd=rig.dir,
        env=rig.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_quickstart_does_what_it_says(rig):
    lines = run_examples(rig, "docs/quickstart.md", "sh").splitlines()
    assert lines[0] == "hello"
    assert sorted(path.name for path in rig.dir.glob("*.gz")) == ["a.txt.gz", "b.txt.gz", "c.txt.gz"]
    assert "  waiting for job 3 to succeed" in lines
    assert "300000" in lines
    assert any("5.3 (d.txt) failed" in line for line in lines)
    assert rig.server_pid is None
    assert [job["state"] for job in rig.json("ls")] == ["succeeded"] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "language", "printed"),
    [
        ("README.md", "python", "succeeded b'a\\nb\\n'\n[1, 2]\n"),
        ("docs/many-tasks.md", "sh", "python fit.py --lr 0.01 --seed 2\n10\n"),
        ("docs/machines.md", "sh", "hello from alice\n"),
        ("docs/workers.md", "sh", "hello\n"),
        ("docs/pools.md", "sh", "task 1\ntask 2\ntask 3\ntask 4\n"),
        ("docs/server.md", "sh", "precious\nprecious\n"),
        ("docs/promises.md", "sh", "1000\n"),
        ("docs/monitoring.md", "sh", "TIME USED"),
        ("docs/settings.md", "sh", "30s\n"),
        ("docs/simulation.md", "sh", "cluster=own  cluster=more.toml"),
        ("docs/python.md", "python", "seed=1 1\n"),
        ("docs/calls.md", "python", "[2]\n"),
        ("docs/http-api.md", "sh", '"counts": {"succeeded": 3}'),
    ],
)
def test_a_pages_examples_run(rig, page, language, printed):
    needs("curl " not in examples(page, language) or shutil.which("curl"), "curl")
    assert printed in run_examples(rig, page, language)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/queues.md", "docs/spread.md"])
def test_a_pages_examples_print_what_it_shows(rig, page):
    shown = examples(page, "text").splitlines()
    printed = run_examples(rig, page, "sh").splitlines()
    assert shown
    assert [line for line in printed if line in shown] == shown, "\n".join(printed)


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
    assert f"\n\n{reference.PARTS[part]()}\n\n<!-- end -->" in read(f"docs/{page}.md"), "run `make docs`"


@pytest.mark.parametrize(("page", "names"), [("docs/scheduling.md", Code), ("docs/many-tasks.md", State)])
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
        for folder in ("src", "tests", "benchmarks", "scripts")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", prose(page))
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in files)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in read("README.md")] == []
