"""Values stay text in every quoting context, in real shells."""

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskyard.model.command.placeholders import compile_job
from taskyard.model.command.shell import quote
from taskyard.model.command.spec import JobSpec
from taskyard.model.errors import BadInput
from taskyard.model.text import from_bytes, to_bytes
from tests.rig import needs

VALUES = [
    "$(touch x); y",
    "`touch x`",
    "'; touch x; '",
    '"; touch x; "',
    "two  spaces *",
    "line\nEOF\ntouch x",
    "back\\slash\\",
    "$HOME ${PATH} {} caf\udce9",
]

# Each script, and what it prints with @ for the value.
CONTEXTS = [
    ("p {}", "[@]"),
    ("p a{}b {}", "[a@b][@]"),
    ("p 'a {} b'", "[a @ b]"),
    ('p "a {} b"', "[a @ b]"),
    ("p \"it's {}\" '\"{}'", "[it's @][\"@]"),
    ('p \\"{}\\\' "\\"{}"', '["@\']["@]'),
    ('p "$(p {})"', "[[@]]"),
    ('p "$(p "{}" \'{}\')" {}', "[[@][@]][@]"),
    ('p "`p {}`"', "[[@]]"),
    ('v=`p "{}"`; p "$v" {}', "[[@]][@]"),
    ('v={}; p "$v"', "[@]"),
    ("(p {}); { p {}; }", "[@][@]"),
    ("p ${unset_name:-{}}", "[@]"),
    ("p ${unset_name:-#} ${unset_name:-a #} '{}'", "[#][a][#][@]"),
    ('p "${unset_name:-{}}"', "[@]"),
    ("p ${} \\{} \\${}", "[$@][\\@][$@]"),
    ("p \"${}\" '${}' '\\{}'", "[$@][$@][\\@]"),
    ("p $((1 << 2)) {}", "[4][@]"),
    ("p '<<' {} \"<<A\"\np {}", "[<<][@][<<A][@]"),
    ("# it's {}\np {} a#'{}'", "[@][a#@]"),
    ("case a in a) p {};; esac; p {}", "[@][@]"),
    ('p "$(case a in b) ;; (c) ;; a) p {};; esac) {}"', "[[@] @]"),
    ('p "$(p case in) {}"', "[[case][in] @]"),
    ('cat <<EOF\nit\'s "{}"\nEOF\np {}', 'it\'s "@"\n[@]'),
    ("cat <<-EOF\n\t$(p {})\n\tEOF\np '{}'", "[@]\n[@]"),
    ("cat <<A; cat <<'B'; p {}\n{}\nA\nit's\nB\np {}", "@\nit's\n[@][@]"),
]


@pytest.fixture(params=["dash", "bash"])
def shell(request):
    needs(shutil.which(request.param), request.param)
    return request.param


def run_script(shell, script, value, folder):
    recipe, (item,) = compile_job(JobSpec(shell='p() { printf "[%s]" "$@"; }\n' + script, each=[value]))
    env = {name: recipe.value(field, 0, item) for name, field in recipe.shell_variables.items()}
    command = [shutil.which(shell), *recipe.argv(0, item)[1:]]
    return from_bytes(subprocess.check_output(command, env=env | {"PATH": "/usr/bin:/bin"}, cwd=folder))


@pytest.mark.parametrize(("script", "printed"), CONTEXTS)
def test_a_value_stays_one_word_of_text(shell, script, printed, tmp_path):
    (tmp_path / "matches-a-glob").touch()
    for value in VALUES:
        assert run_script(shell, script, value, tmp_path) == printed.replace("@", value)
    assert not (tmp_path / "x").exists()


def test_integers_work_in_arithmetic(shell, tmp_path):
    assert run_script(shell, 'p $(({} * 2)) "$(( ({} + 1) ))" {}', "-21", tmp_path) == "[-42][-20][-21]"


@pytest.mark.parametrize("script", ["echo $(({}))", 'echo "$((1 + ({})))"', "(({}))", "echo $(( $(echo {}) ))"])
def test_arithmetic_takes_only_integers_since_shells_evaluate_it(script):
    with pytest.raises(BadInput, match="not an integer"):
        compile_job(JobSpec(shell=script, each=["1", "a[$(touch x)]"]))


def test_a_placeholder_in_a_quoted_here_document_is_refused():
    with pytest.raises(BadInput, match="quoted here-document"):
        compile_job(JobSpec(shell="cat <<'EOF'\n{}\nEOF", each=["a"]))


@given(st.lists(st.sampled_from([*"'\"`\\$()#\n {}", "{}", "<<", "$((", "A", "case ", "esac"])).map("".join))
def test_no_script_however_broken_is_given_the_value_itself(script):
    try:
        recipe, (item,) = compile_job(JobSpec(shell=script, each=["SECRET"]))
    except BadInput:
        return
    text = recipe.argv(0, item)[2]
    assert b"SECRET" not in text
    assert text.count(b"TASKYARD_VALUE_") == script.count("{}")


@settings(max_examples=30)
@given(st.lists(st.binary().map(lambda data: from_bytes(data.replace(b"\0", b""))) | st.text("{}.1,a~*' "), min_size=1))
def test_bash_reads_a_quoted_word_back(words):
    needs(shutil.which("bash"), "bash")
    words = [*words, "{1..3}"]
    line = " ".join(map(quote, words))
    assert line.isprintable()
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert printed.split(b"\0")[:-1] == list(map(to_bytes, words))
