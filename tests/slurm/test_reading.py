"""Options, directives and Slurm's notation, with no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.cli.items.itemfiles import read_script
from taskyard.model.api import GpuView
from taskyard.model.command import launch_placeholders
from taskyard.model.errors import BadInput
from taskyard.slurm import directives, job_options, notation, places, variables
from taskyard.slurm.commands.sbatch import GRAMMAR
from taskyard.slurm.commands.scontrol import scontrol
from taskyard.slurm.sizes import size_of

CLEAN = "#!/bin/bash\n#SBATCH --job-name='a b'  # it's a name\n#SBATCH -t 5\necho hi\n"


def size(line):
    return size_of(job_options.merged(GRAMMAR.parse(line.split())[0]))


@pytest.mark.parametrize(
    "saved",
    [CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), "\ufeff" + CLEAN, CLEAN.replace("5\n", "5\r\n")],
    ids=["CRLF", "CR", "mark", "mixed"],
)
def test_a_script_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "job.sh").write_bytes(saved.encode())
    assert read_script(str(tmp_path / "job.sh")) == CLEAN
    assert directives.read(CLEAN, "job.sh", GRAMMAR) == ([("job-name", "a b"), ("time", "5")], [])


def test_a_file_of_hosts_reads_alike_however_it_was_saved(tmp_path, capsys):
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / "hosts").write_text("a1\r\na2\r\n", encoding)
        assert scontrol(["show", "hostlist", f"{tmp_path}/hosts"]) == 0
    assert capsys.readouterr().out == "a[1-2]\n" * 2
    (tmp_path / "hosts").write_text("a1\r\na2\r\n", "utf-16")
    with pytest.raises(BadInput, match="UTF-16"):
        scontrol(["show", "hostlist", f"{tmp_path}/hosts"])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("\u2013time=5", r"U\+2013"),
        ("-J \u201ca\u201d", r"U\+201C"),
        ("-J\u00a0a", r"U\+00A0"),
        ("-J 'a", "never closed"),
        ("-J two words", "'words' is an unexpected argument"),
        ("--deadline=now+1hour", "does not support --deadline"),
        ("--me=1", "short for --mem and"),
        ("--tiem=5", "no option '--tiem'"),
        ("--requeue=1", "takes no value"),
        ("-J", "needs a value"),
        ("hetjob", "several components"),
    ],
)
def test_a_bad_directive_is_named_with_its_line(line, complaint):
    with pytest.raises(BadInput, match=f"job.sh, line 3: .*{complaint}"):
        directives.read(f"#!/bin/sh\n\n#SBATCH {line}\ntrue\n", "job.sh", GRAMMAR)


def test_a_directive_that_is_a_comment_is_pointed_out():
    script = "#!/bin/sh\n #SBATCH -c 2\nset -e\n#SBATCH -c 3\n#SBATCH -c 4\n"
    options, (indented, late) = directives.read(script, "job.sh", GRAMMAR)
    assert not options and "line 2: this #SBATCH is indented" in indented and "line 4" in late
    assert directives.read("#!/bin/sh\nsbatch <<END\n#SBATCH -c 2\nEND\n", "job.sh", GRAMMAR) == ([], [])


@pytest.mark.parametrize(
    ("line", "tasks", "cpus", "gpus", "kind", "megabytes"),
    [
        ("--gres=gpu", 1, 1, 1, "", 0),
        ("--gres gpu:2 --cpus-per-gpu=3 --mem-per-gpu=1G", 1, 6, 2, "", 2048),
        ("--gres=gpu:a100:4,scratch:1 -n 4 -c 2", 4, 8, 4, "a100", 0),
        ("--gres=gpu:3090:1", 1, 1, 1, "3090", 0),
        ("--gres=gpu:v100", 1, 1, 1, "v100", 0),
        ("--gres=gpu:0", 1, 1, 0, "", 0),
        ("-G h100:2", 1, 1, 2, "h100", 0),
        ("--gpus-per-node=2 --ntasks-per-gpu=2", 4, 4, 2, "", 0),
        ("--gpus-per-task=1 --ntasks-per-node=3", 3, 3, 3, "", 0),
        ("-n 8 -O", 8, 1, 0, "", 0),
    ],
)
def test_sizes_add_up(line, tasks, cpus, gpus, kind, megabytes):
    found = size(line)
    assert (found.tasks, found.cpus, found.gpus, found.gpu_type, found.mem_megabytes) == (
        tasks,
        cpus,
        gpus,
        kind,
        megabytes,
    )


def test_a_type_of_gpu_is_found_in_its_models_name():
    def worker(name, model):
        gpu = GpuView(id="0", uuid="0", model=model, mem=None, mem_used=None, holders=[], outside_use=False)
        return type("Worker", (), {"name": name, "gpus": [gpu]})

    workers = [worker("a", "NVIDIA A100-SXM4-80GB"), worker("b", "NVIDIA A10"), worker("c", "NVIDIA GeForce RTX 3090")]
    assert [places.with_gpus(workers, kind) for kind in ("a100", "A10", "rtx_3090", "3090")] == [
        ["a"],
        ["b"],
        ["c"],
        ["c"],
    ]
    with pytest.raises(BadInput, match="--label gpu=v100"):
        places.with_gpus(workers, "v100")


@given(st.lists(st.from_regex(r"[ab]-?[0-9]{0,3}", fullmatch=True), max_size=12))
def test_a_host_list_reads_back(names):
    assert notation.hosts(notation.host_list(names)) == names


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9), st.integers(1, 3)), min_size=1, max_size=5))
def test_an_array_keeps_its_indexes(parts):
    ranges, throttle = notation.array(",".join(f"{a}-{a + more}:{step}" for a, more, step in parts) + "%2")
    wanted = sorted({index for a, more, step in parts for index in range(a, a + more + 1, step)})
    assert ([index for part in notation.array(notation.array_text(ranges))[0] for index in part], throttle) == (
        wanted,
        2,
    )


@given(st.lists(st.sampled_from(["{", "}", "{job}", "{brace}", "job", "%j", "%x", "%4j", "%%", "%", "%{", "$x", "."])))
def test_a_file_is_named_alike_by_the_worker_and_by_srun(pieces):
    pattern, name = "".join(pieces), "{job}%j"
    marked = variables.file_name(
        pattern, {"SLURM_JOB_ID": "{job}", "SLURM_JOB_NAME": launch_placeholders.literal(name)}, placeholders=True
    )
    direct = variables.file_name(pattern, {"SLURM_JOB_ID": "12", "SLURM_JOB_NAME": name}, placeholders=False)
    assert launch_placeholders.filled(marked.encode(), {b"job": b"12", b"brace": b"{"}).decode() == direct


@pytest.mark.parametrize(
    ("read", "text"),
    [(notation.hosts, "a[1-999999999]"), (notation.hosts, "a[0-999][0-999]"), (notation.selectors, "1_[0-999999999]")],
)
def test_what_is_too_long_to_spell_out_is_refused(read, text):
    with pytest.raises(BadInput, match="past the limit"):
        read(text)
