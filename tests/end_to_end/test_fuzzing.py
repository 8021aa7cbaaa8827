"""Damaged input gives a value or a clear refusal. tests/model/test_parsing.py does the same for sizes and the like."""

import json
import math
import re
from contextlib import closing
from datetime import date
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.cli.items.itemfiles import read_table
from taskyard.client.submission.requirements import read_environment
from taskyard.client.submission.specs import Options, job_spec, with_defaults
from taskyard.model.addressing import selectors
from taskyard.model.code import packs
from taskyard.model.command import grid, service, spec_checks
from taskyard.model.command.placeholders import command_lines
from taskyard.model.command.spec import JobSpec, Table
from taskyard.model.configuration import settings
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.messages.wire import Ended
from taskyard.model.notifications import targets
from taskyard.model.states import Cause
from taskyard.model.timing import moments, periods
from taskyard.model.timing.recurrence import parse_recurrence
from taskyard.simulate.report import page
from taskyard.slurm import begin_time, constraints, directives, job_options, notation, submitting
from taskyard.slurm.commands.sbatch import GRAMMAR
from taskyard.slurm.fields import accounting_table, of_sacct
from taskyard.slurm.options import Answered
from taskyard.slurm.sizes import size_of
from taskyard.worker.disk.journal import Journal, Start
from tests.fuzzing import ODD, a_value_or_a_clear_refusal, examples, joined
from tests.simulate.lab import NODES, PODS, Lab, history, swf
from tests.simulate.test_reading import SACCT


@st.composite
def damaged(draw, text):
    """With a few of its words and marks dropped, or replaced by odd ones or by others of its own."""
    pieces = re.findall(r"[\w.]+|\s+|.", text)
    words = [at for at, piece in enumerate(pieces) if piece[0].isalnum()]
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.sampled_from(words) | st.sampled_from(range(len(pieces))))
        pieces[at] = draw(st.sampled_from(ODD) | st.sampled_from(pieces))
    return "".join(pieces)


SCRIPT = joined(
    *"{}./$'\"\\`()#\n x\0\udcff\ud800", "{}", "{x}", "{{x}}", "{index}", "{job}", "$((", "<<A", "A", most=12
)
ITEMS = st.lists(joined(*"1./ \n'\0\udcff", most=3), min_size=1, max_size=2)
TASKS = st.one_of(
    st.fixed_dictionaries({"each": ITEMS}, optional={"placeholder": SCRIPT}),
    st.fixed_dictionaries({"table": st.builds(Table, st.lists(SCRIPT | st.just("x"), max_size=2), st.lists(ITEMS))}),
    st.just({"array": "1-2"}),
)


@examples(150)
@given(st.one_of(st.fixed_dictionaries({"shell": SCRIPT}), SCRIPT.map(lambda word: {"command": ["a", word]})), TASKS)
def test_placeholders(command, tasks):
    with a_value_or_a_clear_refusal():
        spec_checks.check(job := JobSpec(**command, **tasks))
        assert all(line.isprintable() for line in command_lines(job))


VALUE = joined(
    *ODD, *"12:,-_[]%=@'#\udcff", "G", "gpu", "afterok", "USR1", "B:", "999999999", "%j", "%9a", "ALL", most=5
)
DIRECTIVE = st.one_of(
    st.builds("--{}={}".format, st.sampled_from(GRAMMAR.supported), VALUE | st.sampled_from(["1", "2", "999999999"])),
    st.builds("-{} {}".format, st.sampled_from(sorted(GRAMMAR.names)), VALUE),
    VALUE,
)
NO_CLUSTER = SimpleNamespace(workers=list, queues=list, pools=list, tasks=lambda **_: [])


@examples(150)
@given(st.lists(DIRECTIVE, min_size=1, max_size=3))
def test_sbatch_lines(lines):
    with a_value_or_a_clear_refusal():
        try:
            found, _ = directives.read("\n#SBATCH ".join(["#!/bin/sh", *lines]), "job.sh", GRAMMAR)
        except Answered:
            return
        options = job_options.merged(found)
        job = submitting.spec_of(NO_CLUSTER, options, size_of(options), options.get("job-name", "a"), ["true"])
        if "array" in options:
            job.array = notation.array_text(notation.array(options["array"])[0])
        submitting.send_to_files(job, options, "slurm-%j.out")
        spec_checks.check(job)


LOG = swf(4, (0, 100, 4, 200), (10, 50, 2, 60))
TASK_LIST = PODS + "p,1000,1,1,500,T4|A10,LS,Running,0,100,0\nq,2000,1,2,1000,,LS,Running,1,51,1\n"
NODE_LIST = NODES + "a,8000,1024,2,T4\nb,8000,1024,0,\n"
TOML = 'keep = true\n[[workers]]\nname = "a"\ncount = 2\ncpus = 4\nmem = "1G"\ngpus = 1\nlabels = { a = "b" }\n'
HISTORY = history(
    [{"cpus": 2, "gpus": 1, "gpu_mem": ["8G"], "count": 2, "resources": {"a": 1}}],
    {"tasks": [5, 9], "cpus": 1, "time": "9s", "gpus": 0.5, "preemptible": True, "max_running": 1},
    {"tasks": [1, 1], "after": [1], "nodes": 2, "gpu_mem": "1G", "priority": 1, "submitted_at": 1},
    {"tasks": [2, 2], "after_each": 1, "total_cpus": 3},
    settings={"order": "shortest", "queues.default.max_cpus": 4},
)
FILES = {
    "swf": st.tuples(damaged(LOG), st.none()),
    "sacct": st.tuples(damaged(SACCT), st.none()),
    "export": st.tuples(damaged(HISTORY), st.none()),
    "tasks": st.tuples(damaged(TASK_LIST), st.just(NODE_LIST)),
    "nodes": st.tuples(st.just(TASK_LIST), damaged(NODE_LIST)),
    "toml": st.tuples(st.just(LOG), damaged(TOML)),
}


@pytest.mark.parametrize("kind", FILES)
@examples(50)
@given(data=st.data(), fill=st.sampled_from([None, None, 1.3]))
def test_traces_and_clusters(tmp_path, kind, data, fill):
    with a_value_or_a_clear_refusal():
        found = Lab(tmp_path).study(*data.draw(FILES[kind]), fill=fill)
        figures = json.loads(json.dumps(found.runs[0].as_json(), allow_nan=False))
        assert all(0 <= figure < math.inf for figure in figures.values() if isinstance(figure, float))
        assert figures.get("utilization", 0) < 1.001
        page(found)


@examples(100)
@given(data=st.data())
def test_a_journal_is_read_whatever_it_holds_and_rewritten_without_loss(tmp_path, data):
    path = tmp_path / "journal"
    path.unlink(missing_ok=True)
    with closing(Journal(str(path), "boot")) as journal:
        journal.header.id = "a"
        journal.note_start(Start((1, 0), 1.0, 77, 5))
        journal.note_start(Start((1, 1), 1.0, count=2, runner=(0, 1)))
        journal.note_end(Ended((1, 0), Cause.EXITED, 1.0, 2.0, 0))
        journal.write()
    path.write_text(data.draw(damaged(path.read_text())))
    with closing(Journal(str(path), "boot")) as journal:
        assert journal.write()
    again = Journal(str(path), "boot")
    assert (again.starts, again.ends, again.header) == (journal.starts, journal.ends, journal.header)


_PIECES = [*ODD, *"0159.,:-_[]%#@/= \n", "a", "now", "hour", "2024-01-31", "T", "::1", "unix:", "tyd1", "none", "1h"]


@pytest.mark.parametrize(
    "parse",
    [
        parse_endpoint,
        notation.hosts,
        notation.selectors,
        lambda text: accounting_table.Table("sacct", of_sacct.SACCT_FIELDS, text, {}),
        lambda text: begin_time.unix_time(text, "starttime"),
        lambda text: constraints.labels_for(text, [("a", "1")], 1),
    ],
)
@examples(200)
@given(text=joined(*_PIECES))
def test_addresses_and_slurms_lists(parse, text):
    with a_value_or_a_clear_refusal():
        parse(text)


@examples(300)
@given(key=st.sampled_from(sorted(settings.SETTINGS)), text=joined(*_PIECES, most=3))
def test_the_value_of_a_setting(key, text):
    with a_value_or_a_clear_refusal():
        settings.changed({}, {key: text})


@examples(300)
@given(text=joined(*ODD, *",;\t\n\r", "a", "b", "sep=", "\ufeff", most=14))
def test_a_table(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    with a_value_or_a_clear_refusal():
        table = read_table(str(tmp_path / "table.csv"))
        assert table.rows and {len(row) for row in table.rows} == {len(table.columns)}


NOW = 1_800_000_000.0
ZONES = st.sampled_from([None, "Europe/Berlin", "Pacific/Apia", "Australia/Lord_Howe", "Europe", "../x", *ODD])
TIMES = ["tomorrow 9:00:30", "2027-03-01T22:00+01:00", "9999-12-31 23:59", "0001-01-01", "1d12h", "now"]


@examples(300)
@given(text=st.sampled_from(TIMES).flatmap(damaged), zone=ZONES)
def test_a_point_in_time_means_the_same_once_it_is_pinned(text, zone):
    with a_value_or_a_clear_refusal():
        at = moments.parse_moment(text, NOW, moments.zone_named(zone))
        assert moments.parse_moment(moments.pinned(text, NOW, moments.zone_named(zone)), NOW) == pytest.approx(
            at, abs=1e-3
        )


PERIOD_ENDS = st.sampled_from([*TIMES, "22:00", "today 0:00"]).flatmap(lambda text: st.just(text) | damaged(text))


@examples(300)
@given(start=PERIOD_ENDS, until=PERIOD_ENDS)
def test_the_period_of_a_booking_is_ahead_and_means_the_same_once_it_is_pinned(start, until):
    with a_value_or_a_clear_refusal():
        starts_at, ends_at = period = periods.parse_period(start, until, NOW)
        assert NOW <= starts_at < ends_at < math.inf
        assert periods.parse_period(*periods.pinned_period(start, until, NOW), NOW) == pytest.approx(period, abs=1e-3)


GRID_VALUES = st.sampled_from(["0.1,1e-3", "-2-3,01-12:5", r"64\,64,2027\-01", "0.1-0.5:0.1"]).flatmap(damaged)


@examples(150)
@given(st.dictionaries(st.sampled_from(["a", "b", "A", "index", "", *ODD]), GRID_VALUES, max_size=1), GRID_VALUES)
def test_a_grid_has_a_row_at_each_end(others, values):
    with a_value_or_a_clear_refusal():
        spec_checks.check(job := job_spec(["echo", "{a}"], {"grid": others | {"a": values}}))
        assert next(command_lines(job)).isprintable()
        rows = [item.split(b"\0") for item in grid.items(job.grid, [0, grid.size(job.grid) - 1])]
        assert all(len(row) == len(job.grid) and all(row) for row in rows)


def test_a_grid_is_checked_in_proportion_to_its_text():
    digits = "9" * 100_000
    assert grid.parse_values(f"{digits}-{digits}x") == [f"{digits}-{digits}x"]
    rows = grid.sample_rows({"long": [digits], "many": list(map(str, range(1000)))})
    assert sum(len(value) for row in rows for value in row) < 2 * len(digits)


@examples(200)
@given(text=st.sampled_from(["now+1hour", "03/01/27-4pm", "2027-03-01T22:00:00", "teatime"]).flatmap(damaged))
def test_slurms_start_times(text):
    with a_value_or_a_clear_refusal():
        assert math.isfinite(moments.parse_moment(begin_time.converted(text, date(2027, 1, 15)), NOW))


@examples(300)
@given(
    text=st.sampled_from(["30 2 * * 1-5", "*/15 0,12 L feb,mar sun#2", "0 0 LW * 5L", "@daily", "1h30m"]).flatmap(
        damaged
    ),
    zone=ZONES,
    later=st.floats(0, 10**8),
)
def test_a_recurrence_always_moves_on(text, zone, later):
    with a_value_or_a_clear_refusal():
        recurrence = parse_recurrence(text, zone)
        first = recurrence.first(NOW)
        latest, following = recurrence.around(first, first + later)
        assert NOW <= first <= latest <= first + later < following


@examples(300)
@given(text=st.sampled_from(["https://u:p@[::1]:8443/a/b?c=d", "mailto:a@b.example", "ntfy://topic"]).flatmap(damaged))
def test_a_target_of_notifications(text):
    with a_value_or_a_clear_refusal():
        targets.check_targets([text])
        assert targets.label(text).isprintable()
        assert targets.reach_of(text, ["https://other.example/"]) is None
    with a_value_or_a_clear_refusal():
        targets.reach_of(text, targets.read_allowed(text))


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (selectors.parse_selection, "12.3,14-20,last,name=a*%2C,state=failed,user=alice"),
        (lambda text: list(selectors.parse_dependency(text)), "12,train-*"),
        (service.parse_replicas, "0-4"),
        (lambda text: service.split_name(text, "alice"), "bob/model.v2"),
    ],
)
@examples(150)
@given(data=st.data())
def test_selectors_and_services(parse, text, data):
    with a_value_or_a_clear_refusal():
        parse(data.draw(damaged(text)))


DEFAULTS = """[tool.taskyard]
gpus = 1
time = "4h"
snapshot = false
on = ["a", "b"]
cwd = "."
env = { MODE = "offline", N = 2 }
resource = { licence = 1 }
"""


@examples(300)
@given(text=damaged(DEFAULTS))
def test_a_projects_defaults(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(text)
    with a_value_or_a_clear_refusal():
        spec_checks.check(job_spec(["true"], with_defaults({"env": {"A": "b"}, "unset_env": "N"}, Options)))


REQUIREMENTS = {
    "requirements.txt": "-r other.txt\n--constraint=other.txt\n-e ./local[extra]\nname @ file:local  # why\nnumpy>=2\n",
    "pyproject.toml": '[project]\nrequires-python = ">=3.11"\ndependencies = ["a"]\n'
    '[tool.uv.sources]\na = { path = "local" }',
}


@pytest.mark.parametrize("name", REQUIREMENTS)
@examples(100)
@given(data=st.data())
def test_requirements(tmp_path, name, data):
    text = data.draw(
        damaged(REQUIREMENTS[name]).filter(lambda text: not re.search(r"(?<![\w.])/", text))
    )  # stay inside
    (tmp_path / "other.txt").write_text(f"-r {name}\n")
    (tmp_path / name).write_text(text)
    with a_value_or_a_clear_refusal():
        assert read_environment(str(tmp_path / name), str(tmp_path)).file == name


@examples(300)
@given(path=joined("a", "/", "..", ".", "\0", ".git"), cut=st.integers(0, 30), noise=st.binary(max_size=2))
def test_no_file_of_a_damaged_pack_leads_out_of_its_snapshot(path, cut, noise):
    (pack,) = packs.encode([packs.PackedFile(path.encode(), packs.Kind.PLAIN, b"content")])
    with a_value_or_a_clear_refusal():
        for file in packs.files_in(pack[:cut] + noise + pack[cut + len(noise) :]):
            assert {b"", b".."}.isdisjoint(file.path.split(b"/")) and b"\0" not in file.path
