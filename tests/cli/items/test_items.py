"""Items stay text from the command line and from the client, and placeholders without items are noticed."""

import subprocess
import sys

import pytest

from taskyard import BadInput


def test_an_item_never_runs_as_code(shared):
    item = "$(touch x)"
    assert shared.cli("run", "--each", "-", "--", "sh", "-c", "echo {}", input=item).stdout == item + "\n"
    refused = shared.cli("run", "--each", "-", "--shell", "bash -c 'echo {}'", input=item, status=2)
    assert "would be read as code by bash" in refused.stderr
    job = shared.submit(["env", "sh", "-c", "echo {a}"], table=[{"a": item}])
    assert (job.wait(), job.logs()) == ("succeeded", b"$(touch x)\n")
    with pytest.raises(BadInput, match="would be read as code by python"):
        shared.submit([sys.executable, "-c", "{} or 1"], each=["open('x', 'w')"])
    assert not (shared.dir / "x").exists()


def test_a_placeholder_with_piped_input_and_no_items_is_refused(rig):
    for command in (["run", "--", "echo", "{}"], ["submit", "--shell", "gzip < {} > {.}.gz"]):
        assert "--each -" in rig.cli(*command, input="a\nb\n", status=2).stderr
    assert rig.server_pid is None


@pytest.mark.parametrize(
    ("arguments", "given", "told"),
    [
        (["--verbatim", "echo", "{}"], "a\n", ""),
        (["xargs", "-I", "{}", "echo", "{}"], "a\n", ""),
        (["python", "-c", "d = {}"], "a\n", ""),
        (["fit", '{"options": {}}'], "a\n", ""),
        (["echo", "{}"], None, "--each FILE"),
        (["fit", "--lr={lr}"], "lr\n1\n", "--table -"),
    ],
)
def test_braces_that_may_be_meant_are_passed_on(rig, arguments, given, told):
    stderr = rig.cli("run", "--dry-run", *arguments, input=given).stderr
    assert told in stderr
    assert bool(stderr) == bool(told)


@pytest.mark.parametrize("value", ["", "~", "~/x", "a=~/x"])
def test_a_value_in_sh_c_stays_one_unchanged_word_whatever_the_other_rows_hold(shared, value):
    job = shared.submit(["bash", "-c", "printf '<%s>' {a} {b}"], table=[{"a": value, "b": "last"}])
    assert (job.wait(), job.logs()) == ("succeeded", f"<{value}><last>".encode())


def test_process_substitution_outside_the_task_is_pointed_out(rig):
    script = '"$@" run --dry-run -- cat <(echo a); "$@" run --dry-run -- cat /dev/fd/0'
    command = ["bash", "-c", script, "bash", sys.executable, "-m", "taskyard"]
    done = subprocess.run(command, cwd=rig.dir, env=rig.env, capture_output=True, text=True, check=True)
    assert done.stderr.count("is open only in this shell") == 1
