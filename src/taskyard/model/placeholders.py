"""Turn a submission into a recipe and its items."""

import re
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from taskyard.model import marks, shell
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.indexes import parse_indexes
from taskyard.model.limits import MAX_ITEM_BYTES
from taskyard.model.recipe import BASE, BASE_STEM, INDEX, ITEM, STEM, Recipe, Word
from taskyard.model.spec import JobSpec, Table, early_signal_of, indexes_of, name_of, process_bytes
from taskyard.model.text import from_bytes, plural, printable, quoted, to_bytes

_SHELL: list[Word] = [[b"/bin/sh"], [b"-c"]]
_SHELL_PATH = rb"(?:.*/)?(?:ba|da|k|z)?sh"
_COLUMN_LIKE = r"[^\W\d][\w.-]*"


def compile_job(spec: JobSpec) -> tuple[Recipe, list[bytes]]:
    """The recipe, without the environment, and the items. A plain job and an array have no items."""
    items = _items(spec)
    columns = set(spec.table.columns if spec.table else ()) - {"job", "index"}
    marked = [("--output", spec.output), ("--error", spec.error), *(("--task-env", v) for v in spec.task_env.values())]
    for option, text in marked:
        if mark := mark_in(marks.without(text or "", but=columns), spec):
            raise BadInput(f"{option}: {quoted(mark)} is not filled in there. Use {{job}} and {{index}}.")
    recipe = Recipe(
        words=[],
        columns=[process_bytes(name) for name in spec.table.columns] if spec.table else [],
        cwd=to_bytes(spec.cwd),
        umask=spec.umask,
        output=_file(spec.output),
        error=_file(spec.error),
        truncate=spec.truncate,
        script=None if spec.script is None else to_bytes(spec.script),
        task_variables={to_bytes(name): to_bytes(value) for name, value in spec.task_env.items()},
        early_signal=early_signal_of(spec),
        stdin=spec.stdin,
        pty=spec.pty,
        python=spec.python and replace(spec.python, parent=None, group="", context=None, detach=False),
        given_variables=list(map(to_bytes, spec.env)),
        cwd_given=spec.cwd_given,
    )
    if spec.commands is not None:
        recipe.words = [*_SHELL, [ITEM]]
    elif spec.shell is None:
        recipe.words = [_word(_split(argument, spec)) for argument in spec.command]
    else:
        script = shell.with_variables(_split(spec.shell, spec))
        recipe.words, recipe.shell_variables = [*_SHELL, [to_bytes(script.text)]], script.variables
        _check_numbers(recipe, items, script.arithmetic_fields)
    return recipe, items


def _file(path: str | None) -> bytes | None:
    return None if path is None else b"/dev/null" if path == "none" else to_bytes(path)


def mark_in(text: str, spec: JobSpec) -> str | None:
    """One of the job's placeholders that `text` holds."""
    return next((mark for mark in _marks(spec) if mark in text), None)


def uses_placeholder(recipe: Recipe) -> bool:
    return bool(recipe.shell_variables) or any(isinstance(part, int) for word in recipe.words for part in word)


def fills_in_a_script(recipe: Recipe) -> bool:
    """Whether the command is like `sh -c 'gzip {}'`, in which that shell parses the value."""
    program, *arguments = recipe.words
    if not (len(program) == 1 and isinstance(program[0], bytes) and re.fullmatch(_SHELL_PATH, program[0])):
        return False
    return any(
        option in ([b"-c"], [b"-ec"], [b"-lc"]) and any(isinstance(part, int) and part != INDEX for part in script)
        for option, script in pairwise(arguments)
    )


def command_lines(spec: JobSpec) -> Iterator[str]:
    """Each task's command, as one would type it into a shell."""
    recipe, items = compile_job(spec)
    for position, index in enumerate(parse_indexes(indexes_of(spec))):
        item = items[position] if items else b"%d" % index
        if spec.commands is not None:
            line = from_bytes(item)
            yield line if line.isprintable() else f"/bin/sh -c {shell.quote(line)}"
            continue
        values = [
            f"{name}={shell.quote(from_bytes(recipe.value(field, index, item)))}"
            for name, field in recipe.shell_variables.items()
        ]
        values += [] if spec.script is None else [shell.quote(name_of(spec))]
        yield " ".join([*values, *(shell.quote(from_bytes(word)) for word in recipe.argv(index, item))])


def _items(spec: JobSpec) -> list[bytes]:
    if spec.table is not None:
        _check_table(spec.table)
        items = [b"\0".join(map(process_bytes, row)) for row in spec.table.rows]
    else:
        items = list(map(process_bytes, spec.each or spec.commands or []))
    for position, item in enumerate(items):
        if len(item) > MAX_ITEM_BYTES:
            raise TooLarge(f"item {position} is past the limit of 64K for a line or row. Pass a file name instead.")
    return items


def _check_table(table: Table) -> None:
    if not table.columns:
        raise BadInput("the table has no columns. Name them in its first row.")
    seen = set()
    for name in table.columns:
        if name in seen:
            raise BadInput(f"the table has two columns named {quoted(name)}. Rename one.")
        seen.add(name)
    for position, row in enumerate(table.rows):
        if len(row) != len(table.columns):
            raise BadInput(
                f"row {position} has {plural(len(row), 'cell')} for {plural(len(table.columns), 'column')}."
                " Give every row one cell for each column."
            )


def _marks(spec: JobSpec) -> dict[str, int]:
    if spec.verbatim:
        return {}
    if spec.table is not None:
        return {"{index}": INDEX} | {f"{{{name}}}": at for at, name in enumerate(spec.table.columns) if name}
    if spec.array is None and spec.each is None:
        return {"{index}": INDEX} if spec.nodes or spec.parts else {}
    return {"{index}": INDEX, "{.}": STEM, "{/}": BASE, "{/.}": BASE_STEM, spec.placeholder: ITEM}


def _split(text: str, spec: JobSpec) -> list[str | int]:
    """`text` as literal pieces and the fields between them."""
    fields = _marks(spec)
    if not fields:
        return [text]
    choices = [re.escape(mark) for mark in sorted(fields, key=len, reverse=True)]
    if spec.table is not None:
        choices = [rf"\{{\{{{_COLUMN_LIKE}\}}\}}", *choices, rf"\{{{_COLUMN_LIKE}\}}"]
    pieces: list[str | int] = []
    for at, piece in enumerate(re.split(f"({'|'.join(choices)})", text)):
        shell_variable = at % 2 and str(pieces[-1]).endswith("$") and re.fullmatch(r"\{\w+\}", piece)
        if at % 2 == 0 or shell_variable:
            pieces.append(piece)
        elif piece in fields:
            pieces.append(fields[piece])
        elif piece.startswith("{{"):
            pieces.append(piece[1:-1])
        else:
            columns = printable(", ".join(spec.table.columns if spec.table else []))[:200]
            raise BadInput(
                f"the table has no column {quoted(piece[1:-1])}. Its columns are: {columns}.\n"
                f"To pass the braces on as they are, double them: {{{piece[:60]}}}."
            )
    return pieces


def _word(pieces: list[str | int]) -> Word:
    return [to_bytes(piece) if isinstance(piece, str) else piece for piece in pieces if piece != ""]


def _check_numbers(recipe: Recipe, items: list[bytes], fields: set[int]) -> None:
    """A shell evaluates whatever stands in $(( )), even when it comes from a variable."""
    for field in fields:
        for position, item in enumerate(items):
            if not re.fullmatch(rb"[-+]?[0-9]+", value := recipe.value(field, position, item)):
                raise BadInput(
                    f"{quoted(from_bytes(value))} (item {position}) is not an integer, and stands in $(( ))."
                    " Mend the item, or move the placeholder."
                )
