"""An item never runs as code, whichever program the command hands it to. Commands that are accepted are really run."""

import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskyard.model.command.placeholders import compile_job
from taskyard.model.command.spec import JobSpec, Table
from taskyard.model.errors import BadInput

# Each of these makes the file x, if some program takes it for code.
CODE = [
    "$(touch x)",
    "`touch x`",
    "a; touch x",
    "touch x",
    "'; touch x; '",
    '"; touch x; "',
    "a\ntouch x\n",
    "a[$(touch x)]",
    "-va[$(touch x)]",
    "($(touch x))",
    "open('x', 'w')",
    "'+str(open('x','w'))+'",
    '"+str(open("x","w"))+"',
    '" system("touch x") "',
    "b/w x",
]

COMMANDS = [
    "sh -c 'echo {}'",
    "/bin/bash -o pipefail -euc 'echo \"{}\"'",
    "bash -c -- 'echo {/.}'",
    "sh -c {}",
    "env A=1 nice -n 1 timeout 60 sh -c 'echo {}'",
    "env -i sh -c 'echo {}'",
    "env -S 'sh -c \"echo {}\"'",
    "xargs sh -c 'echo {}'",
    "flock lock -c 'echo {}'",
    "sh -c 'eval \"echo $1\"' sh {}",
    "sh -c \"sh -c 'echo {}'\"",
    "bash -c '[[ {} -eq 1 ]]'",
    "env BASH_ENV={} bash -c true",
    f"{sys.executable} -S -c 'print({{}})'",
    f"{sys.executable} -S -W ignore -uc 'print(\"{{}}\")'",
    f"timeout 60 {sys.executable} -S -c \"print('{{}}')\"",
    "awk -v a=1 'BEGIN { print \"{}\" }'",
    "sed s/a/{}/ /dev/null",
]

SCRIPTS = [
    "bash -c 'echo {}'",
    'true && nice sh -c "echo {}"',
    "\"$BASH\" -c 'echo {}'",
    "eval echo {}",
    "eval {}",
    "A=1 command eval {}",
    "timeout 60 $BASH -c {}",
    "trap 'echo {}' EXIT",
    'v={}; w="echo $v"; eval "$w"',
    'f() { eval "echo $1"; }; f {}',
    'for v in {}; do sh -c "echo $v"; done',
    "V={} sh -c 'eval \"echo $V\"'",
    "echo echo {} | sh",
    "echo echo {} |\n cat | bash -s",
    "{ echo echo {}; } | sh",
    "(echo echo {}) | (sh)",
    "sh <<EOF\necho {}\nEOF",
    "cat <<EOF | sh\necho {}\nEOF",
    'sh <<< "echo {}"',
    "source <(echo echo {})",
    "echo echo {} > script; sh ./script",
    'echo {} | while read -r v; do eval "echo $v"; done',
    'while read -r v; do eval "echo $v"; done <<< {}',
    "printf '%s\\0' {} | xargs -0 -I @ sh -c 'echo @'",
    'sh -c "echo $(basename -- {})"',
    'echo "`eval echo {}`"',
    f"{sys.executable} -S <<EOF\nprint({{}})\nEOF",
    "[[ {} -eq 1 ]]",
    "[[ a = a && ( 1 -lt {} ) ]]",
    "[[ -v {} ]]",
    "test -v {}",
    "let n={}",
    "for ((n={}; 0; )); do :; done",
    "echo $[{}]",
    "n={}; echo $((n + 1))",
    "n={}; a=(1); echo ${a[n]}",
    "a=(1); echo ${a[{}]}",
    "a[{}]=1",
    "a=([{}]=1)",
    "a=(1); unset 'a[{}]'",
    "v=text; echo ${v:{}}",
    "v={}; echo ${!v}",
    "v={}; echo ${v@P}",
    "declare -i n; n={}",
    "declare -a a={}",
    "a=(1); declare a={}",
    "declare {}=1",
    "printf -v {} %s 1",
    "printf {} 1",
    "read {} < /dev/null",
    "RANDOM={}",
    "echo >& {}",
    "compgen -W {}",
    "PS4={}; set -x; :",
]


def spec_of(command, items, *, shell):
    return JobSpec(shell=command, each=items) if shell else JobSpec(command=shlex.split(command), each=items)


def run(spec, folder):
    """Run the first task as a worker with bash would, and return its output."""
    recipe, (item, *_) = compile_job(spec)
    variables = {name: recipe.value(field, 0, item) for name, field in recipe.shell_variables.items()}
    argv = recipe.argv(0, item)
    argv[0] = b"bash" if spec.shell else argv[0]
    env = {"PATH": os.defpath} | variables
    return subprocess.run(argv, env=env, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("command", "shell"), [*((each, False) for each in COMMANDS), *((s, True) for s in SCRIPTS)])
def test_an_item_stays_text_or_is_refused(command, shell, tmp_path):
    compile_job(spec_of(command, ["1"], shell=shell))
    for item in CODE:
        try:
            run(spec_of(command, [item], shell=shell), tmp_path)
        except BadInput as error:
            assert "(item 0)" in str(error)
        assert not (tmp_path / "x").exists(), item


@pytest.mark.parametrize(
    "command",
    [
        "ssh -p 22 host gzip {}",
        "ssh host -t 'gzip {}'",
        "docker run --rm image bash -lc 'gzip {}'",
        "sudo -u bob zsh -c 'gzip {}'",
        "su bob -c 'gzip {}'",
        "conda run -n env python3.12 -c 'load({})'",
        "perl -lne 'print {}'",
        "node --eval=f({})",
        "Rscript -e 'f({})'",
        "psql db -c 'select {}'",
        "sqlite3 db 'select {}'",
        "make target FILE={}",
        "sbatch --wrap 'gzip {}'",
        "./own-interpreter -e 'load({})'",
    ],
)
def test_other_programs_that_read_code_take_only_plain_items(command):
    compile_job(spec_of(command, ["data/a-1_é.txt"], shell=False))
    with pytest.raises(BadInput, match=r"'\$\(touch x\)' \(item 1\) would be read as code by"):
        compile_job(spec_of(command, ["a", "$(touch x)"], shell=False))


@pytest.mark.parametrize(
    ("command", "shell"),
    [
        ("sh -c 'printf %s {}'", False),
        ("timeout 60 env A=1 bash -ec 'printf %s \"{}\"'", False),
        ("sh -c 'printf %s \"$1\"' sh {}", False),
        (f"{sys.executable} -S -c 'import sys; print(end=sys.argv[2])' -c {{}}", False),
        ("printf %s {}", False),
        ("printf %s $'{}'", True),
        ("printf %s $'\\''{} | tail -c +2", True),
        ('eval "$(echo A=1)"; printf %s {}', True),
        ("sh -c 'printf %s \"$1\"' sh {}", True),
        ("V={} sh -c 'printf %s \"$V\"'", True),
        ('f() { local v={}; printf %s "$v"; }; f', True),
        ('o=out; s=/dev/null; echo {} > "$o"; sh "$s"; printf %s {}', True),
        ("cat {} | sh; printf %s {}", True),
    ],
)
def test_any_item_arrives_as_it_is_where_nothing_evaluates_it(command, shell, tmp_path):
    for item in ["it's a (1) [2].txt", '$(touch x); `touch x` "*\\']:
        assert run(spec_of(command, [item], shell=shell), tmp_path) == item


@pytest.mark.parametrize(
    ("command", "shell", "item", "printed"),
    [
        ("bash -c 'echo \"{}\"'", True, "my file.txt", "my file.txt"),
        ("eval echo {}", True, "a/b.txt", "a/b.txt"),
        ("[[ {} -eq -3 ]] && echo yes", True, "-3", "yes"),
        ("declare -A m=([a]=1); echo ${m[{}]}", True, "a", "1"),
        ("echo 1 > {}; echo $(( $(wc -l < {}) + 1 ))", True, "a (1)", "2"),
        (f"{sys.executable} -S -c 'print(\"{{}}\")'", False, "my file.txt", "my file.txt"),
        (f"{sys.executable} -S -c 'print({{}} * 2)'", False, "1e-3", "0.002"),
        ("echo a | sed 's|a|{}|'", True, "d/my file", "d/my file"),
    ],
)
def test_harmless_items_work_in_code(command, shell, item, printed, tmp_path):
    assert run(spec_of(command, [item], shell=shell), tmp_path) == printed + "\n"


@pytest.mark.parametrize(
    "command",
    [
        "python fit.py -c {}",
        "python -m fit -c {}",
        "fit --mode eval --backend parallel {}",
        "awk '{ print }' {}",
        "sed -i s/a/b/ {}",
        "rsync -e ssh {} host:",
    ],
)
def test_an_argument_of_an_interpreter_is_not_taken_for_code(command):
    recipe, (item,) = compile_job(spec_of(command, ["a $(b)"], shell=False))
    assert b"a $(b)" in recipe.argv(0, item)


def test_only_the_cells_that_stand_in_code_must_be_plain():
    command = ["python", "-c", "fit({lr})", "{note}"]
    compile_job(JobSpec(command=command, table=Table(["lr", "note"], [["0.1", "$(a)"]])))
    with pytest.raises(BadInput, match="would be read as code by python"):
        compile_job(JobSpec(command=command, table=Table(["lr", "note"], [["exit()", "a"]])))


@pytest.mark.parametrize("script", ["$(" * 5000 + "{}", "eval " * 20_000 + "{}", "sh -c " * 10_000 + "'a {}'; eval {}"])
def test_a_command_that_is_too_intricate_is_refused(script):
    with pytest.raises(BadInput):
        compile_job(JobSpec(shell=script, each=["$(a)"]))


WORDS = ["sh ", "-c ", "eval ", "for ", "printf ", "-v ", "builtin ", "xargs ", "ssh ", "sed ", "read ", "v=", "$v"]


@given(st.lists(st.sampled_from([*"'\"`\\$()[]|;&<>#\n ", "{}", "{}", "<<", "$'", *WORDS])).map("".join))
def test_any_script_is_accepted_or_refused_with_a_message(script):
    try:
        recipe, (item,) = compile_job(JobSpec(shell=script, each=["$(SECRET)"]))
    except BadInput as error:
        assert "item 0" in str(error) or "here-document" in str(error) or "nested" in str(error)
    else:
        assert b"SECRET" not in recipe.argv(0, item)[2]
