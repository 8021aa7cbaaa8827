"""Files as people save them read the same as clean ones."""

import pytest

from taskyard.cli.items.itemfiles import read_lines, read_table
from taskyard.model.command.spec import Table
from taskyard.model.errors import BadInput

SAVED_AS = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-8 mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last newline": lambda text: text.rstrip("\n"),
    "all of those": lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").rstrip(),
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "file")

    return write


@pytest.mark.parametrize("form", SAVED_AS)
def test_lists_of_items_and_commands_are_read_however_they_were_saved(rig, file, form):
    each = rig.cli("run", "--dry-run", "--each", file(SAVED_AS[form]("a é\n#b\n")), "--", "wc", "{}")
    assert each.stdout == "wc 'a é'\nwc '#b'\n"
    commands = rig.cli("run", "--dry-run", "--commands", file(SAVED_AS[form]("# why\necho é\n  # not\nls | wc\n")))
    assert commands.stdout == "echo é\nls | wc\n"
    assert rig.server_pid is None


def test_settings_are_read_however_they_were_saved(rig, file):
    rig.start(worker=False)
    for number, saved in enumerate(SAVED_AS.values(), 1):
        values = rig.json("config", "apply", file(saved(f'kill_grace = "{number}s"\nexclude_workers = ["a", "b"]\n')))
        assert (values["kill_grace"], values["exclude_workers"]) == (f"{number}s", ["a", "b"])


def test_items_that_end_in_nul_keep_every_other_byte(file):
    assert read_lines(file(b"a\r\nb\0 \0caf\xe9\0"), null=True) == ["a\r\nb", " ", "caf\udce9"]


@pytest.mark.parametrize(
    "text",
    [
        *(saved('lr,name\n0.1,"a, b"\n2,é\n') for saved in SAVED_AS.values()),
        "lr;name\r\n0.1;a, b\r\n;\r\n2;é\r\n;\r\n",
        "lr\tname\n0.1\ta, b\n2\té\n",
        '"lr","name"\n"0.1","a, b"\n"2","é"\n',
        "sep=;\r\nlr;name\r\n0.1;a, b\r\n2;é\r\n",
        'lr , name \n0.1 , "a, b" \n 2  , é ',
        ',lr,name,,\n0,0.1,"a, b",,\n1,2,é,,\n',
    ],
)
def test_a_table_is_read_as_spreadsheets_and_people_save_it(file, text):
    assert read_table(file(text)) == Table(["lr", "name"], [["0.1", "a, b"], ["2", "é"]])


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ('a,b\n" x ,"" ","l1 \nl2"\n', Table(["a", "b"], [[' x ," ', "l1 \nl2"]])),
        ('a,b\n5" disk ,007\n', Table(["a", "b"], [['5" disk', "007"]])),
        ("size (x,y,z);n\n1;2\n", Table(["size (x,y,z)", "n"], [["1", "2"]])),
        ("a\tb\n\t1\n", Table(["a", "b"], [["", "1"]])),
        ("a\nx;y\n", Table(["a"], [["x;y"]])),
    ],
)
def test_cells_stay_as_they_were_written(file, text, table):
    assert read_table(file(text)) == table


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n", "has no rows"),
        ("a,b\n1,2\n3\n", "line 3, has 1 cell"),
        ("My sweep,,\na,b,c\n1,2,3\n", "Begin with the column names"),
        ("lr\n0,1\n", "line 2, has 2 cells"),
        ('a,b\n1,"2\n3,4\n', "line 3: unexpected end"),
        ("a,b\n1,2\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused_and_not_guessed_at(file, content, cause):
    with pytest.raises(BadInput, match=cause):
        read_table(file(content))
