"""A table as people save it gives the tasks of the clean one, or a message that names the cause."""

import pytest

from taskyard.cli.itemfiles import read_lines, read_table
from taskyard.model.errors import BadInput
from taskyard.model.placeholders import command_lines
from taskyard.model.spec import JobSpec

COMMAND = ["fit", "{lr}", "{batch_size}"]
CLEAN = "lr,batch_size,note\n0.1,32,café\n0.2,64,b\n0.4,128,c\n"
TASKS = ["fit 0.1 32", "fit 0.2 64", "fit 0.4 128"]


def dry_run(rig, content, *options, status=0, source="--table", command=COMMAND):
    (rig.dir / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return rig.cli("run", "--dry-run", source, "file", *options, *(["--", *command] if command else []), status=status)


@pytest.fixture
def tasks_of(tmp_path):
    def read(text, command=COMMAND):
        (tmp_path / "file").write_text(text)
        return list(command_lines(JobSpec(command=command, table=read_table(str(tmp_path / "file"), command))))

    return read


def test_a_title_and_the_case_of_the_names_make_no_difference(rig):
    for text in (CLEAN.replace("lr", "LR"), "My sweep,,\n\n" + CLEAN):
        assert dry_run(rig, text).stdout.splitlines() == TASKS


def test_what_is_meant_for_readers_is_refused_until_it_is_said_to_be_meant(rig):
    for text, cause in [
        ("lr;batch_size\n0,1;32\n", "line 2, has '0,1' for 'lr', which looks like a number with a decimal comma"),
        (CLEAN + "Total,224,\n", "line 5, looks like a total"),
        (CLEAN.replace("\n", "\n1/step,images,\n", 1), "line 2, looks like a row of units"),
    ]:
        assert cause in dry_run(rig, text, status=2).stderr
    assert dry_run(rig, "lr;batch_size\n0,1;32\n", "--unchecked-table").stdout == "fit 0,1 32\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_then_read(rig, encoding):
    content, command = CLEAN.encode(encoding), ["echo", "{note}"]
    assert f"--encoding {encoding}" in dry_run(rig, content, status=2, command=command).stderr
    assert dry_run(rig, content, "--encoding", encoding, command=command).stdout == "echo café\necho b\necho c\n"


def test_lists_take_an_encoding_too(rig):
    content = "echo café\r\n".encode("cp1252")
    assert "line 1, is not UTF-8" in dry_run(rig, content, source="--commands", command=[], status=2).stderr
    assert dry_run(rig, content, "--encoding", "cp1252", source="--commands", command=[]).stdout == "echo café\n"


def test_bytes_that_are_not_utf8_are_kept_for_files_that_exist_or_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list").write_bytes(b"caf\xe9\n")
    with pytest.raises(BadInput, match="--encoding raw"):
        read_lines("list")
    assert read_lines("list", encoding="raw") == ["caf\udce9"]
    (tmp_path / "caf\udce9").touch()
    assert read_lines("list") == ["caf\udce9"]


@pytest.mark.parametrize(
    ("encoding", "cause"), [("ascii", "is not ascii"), ("nope", "not known"), ("hex", "not known")]
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, cause):
    (tmp_path / "file").write_text(CLEAN)
    with pytest.raises(BadInput, match=cause):
        read_table(str(tmp_path / "file"), encoding=encoding)


def test_a_tilde_in_the_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "list").write_text("a\n")
    assert read_lines("~/list") == ["a"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("batch_size", "Batch Size"),
        "# Exported: today\n# Source: the lab\n" + CLEAN,
        "Sweep, second try, by Ann\n" + CLEAN,
        "Settings,Sizes,\n" + CLEAN,
        "Sweep, second try\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace("café", "0,1"),
    ],
)
def test_the_placeholders_find_the_header(tasks_of, text):
    assert tasks_of(text) == TASKS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("LR,Lr,batch_size\n1,2,3\n", "no column 'lr'"),
        ("name,value\nlr,batch_size\na,b\n", "no column 'lr'"),
        (",first,second\nlr,batch_size,2\na,1,2\n", "Begin with the column names|no column 'lr'"),
        (CLEAN + CLEAN, "line 5, repeats the names"),
        (CLEAN + "0.7,224,\n", "looks like a total"),
        (CLEAN + "Mean,75,\n", "looks like a total"),
        ("lr,batch_size\na,1\nb,2\nc,4\nSum,7\n", "looks like a total"),
        ("lr,batch_size\na,1\nb,2\nc,6\nAverage,3\n", "looks like a total"),
        ("lr,batch_size\na,1\nb,2\nTotal (2 runs),3\n", "looks like a total"),
        ("lr,batch_size\na,1\nb,2\nSubtotal,3\nc,4\n", "line 4, looks like a total"),
        ("lr,batch_size\nname,kg\na,1\nb,2\n", "row of units"),
        ("lr;batch_size\n2,5%;1\n", "decimal comma"),
        (CLEAN + "Source: the lab,,\n", "looks like a note"),
        (CLEAN.replace("\n", "\n-,-,\n", 1), "row of units"),
        (CLEAN.replace("\n", "\n[1/s],(n),text\n", 1), "row of units"),
        (CLEAN.replace("128", '"1,024"'), "thousands separators"),
        (CLEAN.replace(",", ";").replace("128", "1.024"), "thousands separators"),
        (CLEAN.replace("0.2", '"0,02"'), "decimal comma"),
        (CLEAN.replace("0.2", "#DIV/0!"), "spreadsheet's error"),
    ],
)
def test_a_doubtful_table_is_refused(tasks_of, text, cause):
    with pytest.raises(BadInput, match=cause):
        tasks_of(text)


@pytest.mark.parametrize(
    "rows",
    [
        "0.1,None\n0.1,3\n0.1,5\n",
        "auto,auto\n0.1,3\n0.2,5\n",
        "0.1,3\n0.1,5\n0.1,auto\n",
        "1,1\n1,1\n2,2\n4,4\n",
        "mean,1\nmax,2\nsum,3\n",
        'a,0\nb,"0,1"\n',
        "a,small\nb,3\nc,5\n",
        "none,8\nmax,8\nsum,8\nmean,8\n",
    ],
)
def test_ordinary_sweeps_are_not_doubted(tasks_of, rows):
    assert len(tasks_of("lr,batch_size\n" + rows)) == rows.count("\n")


def test_a_single_column_may_begin_with_a_word(tasks_of):
    assert tasks_of("step\nbest\n100\n200\n", ["p", "{step}"]) == ["p best", "p 100", "p 200"]
    with pytest.raises(BadInput, match="row of units"):
        tasks_of("step\nms\n100\n200\n", ["p", "{step}"])


def test_index_is_refused_where_it_could_also_be_a_column(tasks_of):
    assert tasks_of("Index,a\n0,x\n1,y\n", ["p", "{index}"]) == ["p 0", "p 1"]
    with pytest.raises(BadInput, match="could be the task's index or the column 'Index'"):
        tasks_of("Index,a\n7,x\n", ["p", "{index}"])
