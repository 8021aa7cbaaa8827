"""Constraints, files of programs and PMI's messages: damaged ones are refused clearly, and sound ones mean the same."""

import os
import socket
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.errors import BadInput
from taskyard.model.resources import has_labels
from taskyard.slurm import constraints
from taskyard.slurm.job_steps.mpi import wire
from taskyard.slurm.job_steps.mpi.exchange import Broken
from taskyard.slurm.job_steps.mpi.world import World
from taskyard.slurm.job_steps.multi_prog import Programs
from taskyard.slurm.job_steps.relay import Part
from tests.fuzzing import ODD, a_value_or_a_clear_refusal, examples, joined

VALUES = {"chip": ["a100", "h100", None], "disk": ["ssd", "hdd", None], "net": ["ib", None]}
WORKERS = [{k: v for k, v in zip(VALUES, each, strict=True) if v} for each in product(*VALUES.values())]
OFFERED = [label for labels in WORKERS for label in labels.items()]


def _feature(name):
    return name, [any(name in (*label, "=".join(label)) for label in labels.items()) for labels in WORKERS]


def _operation(left, operator, right):
    """Operators apply from left to right, so only the right side needs parentheses."""
    combine = any if operator == "|" else all
    return f"{left[0]}{operator}({right[0]})", list(map(combine, zip(left[1], right[1], strict=True)))


# Each is its text, and whether it holds for each worker.
CONSTRAINTS = st.recursive(
    st.sampled_from(["a100", "h100", "ssd", "disk", "ib", "disk=hdd", "nowhere"]).map(_feature),
    lambda inner: st.builds(_operation, inner, st.sampled_from("&|,"), inner),
    max_leaves=5,
)


@examples(100)
@given(CONSTRAINTS)
def test_a_constraint_chooses_the_workers_for_which_it_holds(constraint):
    text, holds = constraint
    if any(holds):
        wanted = constraints.labels_for(text, OFFERED, 1).items()
        assert [has_labels(labels, wanted) for labels in WORKERS] == holds
    else:
        with pytest.raises(BadInput, match="no worker"):
            constraints.labels_for(text, OFFERED, 1)


@examples(150)
@given(joined(*ODD, *"()[]&|,*=!12", "a100", "ssd", "chip", most=9), st.integers(1, 2))
def test_a_damaged_constraint(text, nodes):
    with a_value_or_a_clear_refusal():
        constraints.labels_for(text, OFFERED, nodes)


@examples(200)
@given(joined(*ODD, *"\n\r\t '#*,-12\udcff\u00a0", "\n* a", "0 a", "\n1-2 b", "\\\n", "%t", "%o", "999999999", most=9))
def test_a_damaged_file_of_programs(tmp_path, text):
    (path := tmp_path / "programs").write_bytes(os.fsencode(text))
    with a_value_or_a_clear_refusal():
        programs = Programs(str(path))
        tasks = int(programs.with_count({}, 1).get("ntasks", 1))
        programs.check(tasks)
        if tasks < 100:
            assert [bool(command[0]) for command in programs.commands([], tasks)] == [True] * tasks


@examples(50)
@given(
    st.lists(joined(*" \t'\\#%\"é\u00a0", "%t", "a", most=4), max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_arguments_come_through_a_file_of_programs_however_it_was_saved(tmp_path, words, line_end, mark):
    written = " ".join("'" + word.replace("'", r"'\''") + "'" for word in words)
    text = f"{mark}# it's a comment \\\n1 a\\\nb%t\n\n*\t%o {written}\n".replace("\n", line_end)
    (path := tmp_path / "programs").write_bytes(text.encode())
    found = [list(map(os.fsencode, command)) for command in Programs(str(path)).commands(["z"], 3)]
    wanted = [["0", *words, "z"], ["ab1", "z"], ["2", *words, "z"]]
    assert found == [[word.encode() for word in command] for command in wanted]


@pytest.fixture
def task():
    """Makes a world of one task, and returns it with that task's socket."""
    made = []

    def make():
        ids = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}
        part = Part(**dict.fromkeys(Part.__struct_fields__) | {"variables": ids, "position": 0, "counts": [1]})
        close()
        made.extend([world := World(part), world.admit(0)[0]])
        return tuple(made)

    def close():
        while made:
            made.pop().close()

    yield make
    close()


def _framed(text):
    return f"{len(text):<6}{text}"


_REQUESTS = "init fullinit put get kvs-put kvs-get info-putnodeattr info-getnodeattr barrier_in kvs-fence abort spawn"
_FIELD = st.builds(
    "{}={}".format, st.sampled_from(["key", "value", "pmi_version", "exitcode", "wait", "thrid"]), joined(*ODD, most=2)
)
_WORDS = st.tuples(st.sampled_from(_REQUESTS.split()).map("cmd={}".format), _FIELD, _FIELD)
MESSAGES = st.one_of(
    _WORDS.map(lambda words: " ".join(words) + "\n"),
    _WORDS.map(lambda words: _framed(";".join(words) + ";")),
    st.just("cmd=init pmi_version=2\n"),
    joined(*ODD, *"\n;=", "cmd=", "999999", most=4),
)


@examples(150)
@given(messages=st.lists(MESSAGES, max_size=4))
def test_damaged_pmi_messages_at_most_stop_the_step(task, messages):
    world, connection = task()
    try:
        for message in messages:
            connection.sendall(message.encode())
            world.serve(0)
        world.note_end(0, 0)
    except Broken as failure:
        assert 0 < failure.status < 256 and str(failure).isprintable() and 0 < len(str(failure)) < 300


@examples(50)
@given(value=joined(*"a=,\t\xa0\x85\xff", ";;", most=6), version=st.integers(1, 2), piece=st.integers(1, 40))
def test_a_pmi_value_comes_back_as_it_was_put_however_the_bytes_arrive(task, value, version, piece):
    world, connection = task()
    put, get = f"cmd=put key=k value={value}\n", "cmd=get key=k\n"
    if version == 2:
        put, get = _framed(f"cmd=kvs-put;key=k;value={value};"), _framed("cmd=kvs-get;key=k;")
    data = f"cmd=init pmi_version={version}\n{put}{get}".encode("latin-1")
    for at in range(0, len(data), piece):
        connection.sendall(data[at : at + piece])
        world.serve(0)
    assert connection.recv(9999).decode("latin-1").endswith(f"value={value}" + "\n;"[version - 1])


def test_a_task_that_never_reads_its_answers_cannot_block_srun(task, monkeypatch):
    monkeypatch.setattr(wire, "_SEND_SECONDS", 0.01)
    world, connection = task()
    with pytest.raises(Broken, match="does not read"):
        while True:
            with suppress(BlockingIOError):
                connection.send(b"cmd=get_maxes\n" * 100, socket.MSG_DONTWAIT)
            world.serve(0)
