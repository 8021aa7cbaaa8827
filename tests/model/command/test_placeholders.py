import pytest

from taskyard.model.command.placeholders import compile_job
from taskyard.model.command.spec import JobSpec, Table, name_of
from taskyard.model.errors import BadInput

TABLE = Table(["lr", "batch size"], [["0.1", "{lr}"]])


def filled(argument, **options):
    recipe, items = compile_job(JobSpec(command=["p", argument], **options))
    return recipe.argv(7, items[0] if items else b"7")[1].decode()


@pytest.mark.parametrize(
    ("argument", "item", "result"),
    [
        ("{}", "a b", "a b"),
        ("{.}", "d.x/a.tar.gz", "d.x/a.tar"),
        ("{.}", "d.x/a", "d.x/a"),
        ("{/}", "d/a.gz", "a.gz"),
        ("{/}", "d/e/", "e"),
        ("{/.}", "d/a.gz", "a"),
        ("{/.}", "d/.profile", ".profile"),
        ("out/{index}-{}-{}", "a", "out/7-a-a"),
        ("{}", "{index} {.}", "{index} {.}"),
        ("{print $1} {x} ${index}", "a", "{print $1} {x} ${index}"),
    ],
)
def test_placeholders_stand_for_parts_of_the_line(argument, item, result):
    assert filled(argument, each=[item]) == result


@pytest.mark.parametrize(
    ("argument", "options", "result"),
    [
        ("{} {index}", {"array": "7"}, "7 7"),
        ("{} {index}", {}, "{} {index}"),
        ("@@ {}", {"each": ["a"], "placeholder": "@@"}, "a {}"),
        ("{lr}/{batch size}/{index}", {"table": TABLE}, "0.1/{lr}/7"),
        ('{{other}} ${HOME} {"a": 1} {}', {"table": TABLE}, '{other} ${HOME} {"a": 1} {}'),
    ],
)
def test_the_kind_of_job_decides_which_placeholders_count(argument, options, result):
    assert filled(argument, **options) == result


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE, "no column 'rate'. Its columns are: lr, batch size"),
        (Table(["rate", "rate"], [["1", "2"]]), "two columns named 'rate'"),
        (Table(["rate"], [["1", "2"]]), "2 cells for 1 column"),
    ],
)
def test_a_table_that_does_not_match_is_refused(table, cause):
    with pytest.raises(BadInput, match=cause):
        filled("{rate}", table=table)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (JobSpec(command=["/usr/bin/gzip", "a"]), "gzip"),
        (JobSpec(shell="A=1 ./fit.py | tee"), "fit.py"),
        (JobSpec(shell="KEY='a secret' B=\"$HOME/b c\" fit"), "fit"),
        (JobSpec(shell="KEY=$(cat /keys/secret) fit"), "sh"),
        (JobSpec(shell="KEY=a\\ secret fit"), "sh"),
        (JobSpec(shell="cat</data/secret"), "cat"),
        (JobSpec(commands=["make all"]), "make"),
        (JobSpec(command=["caf\udce9"]), "caf\\xe9"),
    ],
)
def test_a_job_is_named_after_its_program(spec, name):
    assert name_of(spec) == name
