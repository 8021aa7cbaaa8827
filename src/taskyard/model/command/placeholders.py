"""Compile a submission into a recipe, which is its command with the placeholders found, and its items.

An item is what one task works on: a line of `--each` or `--commands`, a row of `--table`, a combination of `--grid`, or
the several values of a `--batch`. A field is the number that stands for a placeholder in a recipe.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from taskyard.model.addressing.indexes import parse_indexes
from taskyard.model.command import batching, grid, launch_placeholders, paging, shell
from taskyard.model.command.columns import COLUMN_LIKE, IN_BRACES, key_of
from taskyard.model.command.recipe import BASE, BASE_STEM, FOLDER, INDEX, ITEM, STEM, Recipe, Word
from taskyard.model.command.service import PORT_PLACEHOLDER
from taskyard.model.command.spec import JobSpec, Table, early_signal_of, indexes_of, name_of, process_bytes
from taskyard.model.errors import BadInput, TooLarge
from taskyard.model.limits import MAX_ITEM_BYTES
from taskyard.model.text import from_bytes, printable, quoted, to_bytes

_SHELL: list[Word] = [[b"/bin/sh"], [b"-c"]]
# A command is searched once for each field. Past this much work it is searched once for all, which may refuse more.
_MOST_SEARCHED_CHARACTERS = 50_000

_Pieces = list[str | int]  # literal text, and the fields between


def compile_job(spec: JobSpec) -> tuple[Recipe, Sequence[bytes]]:
    """Return the job's recipe, without its environment, and the items that must be stored with it.

    A plain job and an array have no items, and `computed_items` gives those of a grid or of a batched array. Raise
    BadInput if a placeholder is misplaced, or if an item could run as code.
    """
    try:
        recipe, items = _compile(_with_sample(spec))
    except BadInput as error:  # a position in the sample would mean nothing to the user
        raise type(error)(re.sub(r" \(item [0-9]+\)", "", str(error)) if spec.grid else str(error)) from None
    if spec.batch:
        if spec.array is not None:
            numbers = parse_indexes(spec.array)
            _check_batch(min(spec.batch, numbers.size) * (len(str(numbers.index(numbers.size - 1))) + 1))
        items = batching.Batches(items, spec.batch)
        _check_batch(items.most_bytes())
    return recipe, [] if spec.grid else items


def has_computed_items(spec: JobSpec) -> bool:
    """Return whether the job's items follow from its specification, so that they are not stored."""
    return bool(spec.grid or (spec.batch and spec.array))


def computed_items(spec: JobSpec, positions: Iterable[int]) -> Iterator[bytes]:
    """Yield the items at these positions, for a job that `has_computed_items`."""
    if spec.grid:
        return grid.items(spec.grid, positions)
    return batching.of_array(spec.array or "", spec.batch or 1, positions)


def _with_sample(spec: JobSpec) -> JobSpec:
    """Give a grid the small table that stands in for it while its placeholders and values are checked."""
    return replace(spec, table=Table(list(spec.grid), grid.sample_rows(spec.grid))) if spec.grid else spec


def _check_batch(size_bytes: int) -> None:
    if size_bytes > MAX_ITEM_BYTES:
        raise TooLarge("the items of one task are past the limit of 64K together. Give a smaller --batch.")


def _compile(spec: JobSpec) -> tuple[Recipe, Sequence[bytes]]:
    """Return the recipe, and the lines or rows that it was checked against."""
    if spec.table is not None:
        _check_columns(spec.table)
    items = paging.items_of(spec)
    columns = set(spec.table.columns if spec.table else ()) - {"job", "index"}
    templates = [("--output", spec.output), ("--error", spec.error)]
    templates += [("--task-env", value) for value in spec.task_env.values()]
    for option, text in templates:
        if placeholder := placeholder_in(launch_placeholders.without(text or "", but=columns), spec):
            raise BadInput(f"{option}: {quoted(placeholder)} is not filled in there. Use {{job}} and {{index}}.")
    recipe = Recipe(
        words=[],
        columns=[process_bytes(name) for name in spec.table.columns] if spec.table else [],
        is_batched=bool(spec.batch),
        cwd=to_bytes(spec.cwd),
        umask=spec.umask,
        process=spec.process,
        prefers_bash=spec.shell is not None or spec.commands is not None,
        output=_file(spec.output),
        error=_file(spec.error),
        truncate=spec.truncate,
        script=None if spec.script is None else to_bytes(spec.script),
        task_variables={to_bytes(name): to_bytes(value) for name, value in spec.task_env.items()},
        early_signal=early_signal_of(spec),
        environment=spec.environment,
        setup=None if spec.setup is None else to_bytes(spec.setup),
        pin=spec.pin,
        stdin=spec.stdin,
        pty=spec.pty,
        python=spec.python
        and replace(spec.python, parent=None, group="", context=None, detach=False, has_futures=False),
        given_variables=list(map(to_bytes, spec.env)),
        cwd_given=spec.cwd_given,
        code=spec.code,
        collect=spec.collect,
        follows_tasks=spec.after_each is not None,
    )
    if spec.commands is not None:
        recipe.words = [*_SHELL, [ITEM]]
    elif spec.shell is None:
        _set_command(recipe, spec, items)
    else:
        _set_shell(recipe, _split(spec.shell, spec), items)
    if service := spec.service:  # a replica's item is the port that its worker has chosen
        recipe.shell_variables["PORT"] = ITEM
        if service.python:
            recipe.python, recipe.script = service.python, service.function
    return recipe, items


def _set_shell(recipe: Recipe, script: _Pieces, items: Sequence[bytes]) -> None:
    """Put the string of `--shell` into the recipe. The values of a batch become the shell's arguments."""
    if recipe.is_batched:
        batching.check_script(script)
    text, recipe.shell_variables = shell.with_variables(script, ITEM if recipe.is_batched else None)
    recipe.words = [*_SHELL, [to_bytes(text)]]
    problem = _unsafe_value(recipe, items, [["sh"], ["-c"], script], by_variable=2)
    if recipe.is_batched:
        recipe.words += [[b"bash"], [ITEM]]
        two_values: _Pieces = [ITEM, " ", ITEM]
        twice = [each for piece in script for each in (two_values if piece == ITEM else [piece])]
        problem = problem or _unsafe_value(recipe, items, [["sh"], ["-c"], twice], by_variable=2)
        problem = problem or _unsafe_value(recipe, items, [["sh"], ["-c"], [text], ["bash"], [ITEM]])
    if problem:
        raise BadInput(problem)


def _set_command(recipe: Recipe, spec: JobSpec, items: Sequence[bytes]) -> None:
    """Put the program and its arguments into the recipe.

    Values are pasted into the arguments. If `sh -c` could then run or change one, its script gets variables instead.
    """
    words = [_split(argument, spec) for argument in spec.command]
    recipe.words = list(map(_word, words))
    program: list[_Pieces] = [] if spec.script is None else [["script"]]
    problem = _unsafe_value(recipe, items, program + words)
    if spec.batch:
        batching.check_command(spec.command, words, has_script=bool(program))
        for longer in batching.repeated(words):
            problem = problem or _unsafe_value(recipe, items, program + longer)
    at = _script_with_fields(spec, words) if items and not program and not spec.batch else None
    if at is not None and (problem or _changes_when_pasted(recipe, items, words[at])):
        text, recipe.shell_variables = shell.with_variables(words[at])
        recipe.words[at] = [to_bytes(text)]
        problem = _unsafe_value(recipe, items, words, by_variable=at)
    if problem:
        raise BadInput(problem)


def _script_with_fields(spec: JobSpec, words: list[_Pieces]) -> int | None:
    """Return the position of the script in `sh -c SCRIPT`, if it has both placeholders and code of its own."""
    from taskyard.model.command.interpreters import script_of_shell

    at = script_of_shell(spec.command)
    if at is None or not any(isinstance(piece, int) for piece in words[at]):
        return None
    return at if any(isinstance(piece, str) and piece.strip() for piece in words[at]) else None


def _changes_when_pasted(recipe: Recipe, items: Sequence[bytes], script: _Pieces) -> bool:
    """Return whether some value is unquoted in the script, and is empty or has a `~` that a shell would expand."""
    fields = shell.unquoted_fields(script) - {INDEX}
    values = (recipe.value(field, position, item) for field in fields for position, item in enumerate(items))
    return any(not value or value.startswith(b"~") or b"=~" in value or b":~" in value for value in values)


def _unsafe_value(
    recipe: Recipe, items: Sequence[bytes], words: list[_Pieces], by_variable: int | None = None
) -> str | None:
    """Describe the first value that could run as code in this command, if there is one."""
    fields = sorted({piece for word in words for piece in word if isinstance(piece, int)} - {INDEX})
    if not (items and fields):
        return None
    from taskyard.model.command.hazards import in_command
    from taskyard.model.command.shell_syntax import ITEM as MARKER

    length = sum(len(str(piece)) for word in words for piece in word)
    groups = [{field} for field in fields] if len(fields) * length <= _MOST_SEARCHED_CHARACTERS else [set(fields)]
    for group in groups:
        probe = ["".join(p if isinstance(p, str) else MARKER if p in group else "0" for p in word) for word in words]
        for hazard in in_command(probe, by_variable):
            is_unsafe = re.compile(hazard.unsafe).search
            for position, item, field in ((at, item, field) for at, item in enumerate(items) for field in group):
                if is_unsafe(value := recipe.value(field, position, item)):
                    return f"{quoted(from_bytes(value))} (item {position}) {hazard.complaint}"
    return None


def _file(path: str | None) -> bytes | None:
    """Return the path of an output file as the worker needs it, with `none` turned into /dev/null."""
    if path is None:
        return None
    return b"/dev/null" if path == "none" else to_bytes(path)


def placeholder_in(text: str, spec: JobSpec) -> str | None:
    """Return one of the job's command placeholders that occurs in the text, or None."""
    return next((placeholder for placeholder in _fields_by_placeholder(spec) if placeholder in text), None)


def uses_placeholder(recipe: Recipe) -> bool:
    """Return whether the recipe's command has any placeholder."""
    return bool(recipe.shell_variables) or any(isinstance(part, int) for word in recipe.words for part in word)


def command_lines(spec: JobSpec) -> Iterator[str]:
    """Yield each task's command, as one would type it into a shell."""
    recipe, items = compile_job(spec)
    if spec.service:
        yield command_line(spec, recipe, 0, PORT_PLACEHOLDER.encode())
        return
    indexes = parse_indexes(indexes_of(spec))
    given = computed_items(spec, range(indexes.size)) if has_computed_items(spec) else iter(items)
    for index in indexes:
        yield command_line(spec, recipe, index, next(given, None))


def command_line(spec: JobSpec, recipe: Recipe, index: int, item: bytes | None) -> str:
    """Return the command of one task, as one would type it into a shell. An array's task has no `item`."""
    item = b"%d" % index if item is None else item
    if spec.commands is not None:
        line = from_bytes(item)
        return line if line.isprintable() else f"bash -c {shell.quote(line)}"
    values = [
        f"{name}={shell.quote(from_bytes(recipe.value(field, index, item)))}"
        for name, field in recipe.shell_variables.items()
    ]
    values += [] if spec.script is None else [shell.quote(name_of(spec))]
    words = [shell.quote(from_bytes(word)) for word in recipe.argv(index, item)]
    return " ".join([*values, *(["bash", *words[1:]] if recipe.prefers_bash else words)])


def _check_columns(table: Table) -> None:
    """Raise BadInput unless the table has distinct columns."""
    if not table.columns:
        raise BadInput("the table has no columns. Name them in its first row.")
    seen = set()
    for name in table.columns:
        if name in seen:
            raise BadInput(f"the table has two columns named {quoted(name)}. Rename one.")
        seen.add(name)


def _fields_by_placeholder(spec: JobSpec) -> dict[str, int]:
    """Return the placeholders that this job's command may use, each with its field."""
    if spec.verbatim:
        return {}
    if spec.service:
        return {PORT_PLACEHOLDER: ITEM}
    if columns := spec.table.columns if spec.table else spec.grid:
        return {"{index}": INDEX} | {f"{{{name}}}": at for at, name in enumerate(columns) if name}
    if spec.array is None and spec.each is None:
        return {"{index}": INDEX} if spec.nodes or spec.parts else {}
    return {"{index}": INDEX, "{.}": STEM, "{/}": BASE, "{/.}": BASE_STEM, "{//}": FOLDER, spec.placeholder: ITEM}


def _split(text: str, spec: JobSpec) -> _Pieces:
    """Split the text into literal pieces and the fields between them."""
    if not (fields := _fields_by_placeholder(spec)):
        return [text]
    choices = [re.escape(placeholder) for placeholder in sorted(fields, key=len, reverse=True)]
    if spec.table is not None:
        choices = [rf"\{{\{{{COLUMN_LIKE}\}}\}}", *choices, IN_BRACES]
    pieces: _Pieces = []
    for at, piece in enumerate(re.split(f"({'|'.join(choices)})", text)):
        is_after_dollar = at % 2 and str(pieces[-1]).endswith("$")
        if at % 2 == 0 or (is_after_dollar and re.fullmatch(r"\{\w+\}", piece)):
            pieces.append(piece)
        elif piece in fields and (spec.table is None or fields[piece] != INDEX):
            pieces.append(fields[piece])
        elif piece.startswith("{{"):
            pieces.append(piece[1:-1])
        elif spec.table is not None:
            pieces.append(_inexact_column(piece[1:-1], spec.table, is_grid=bool(spec.grid)))
    return pieces


def _inexact_column(name: str, table: Table, *, is_grid: bool) -> str | int:
    """Return the field for text in braces that is not exactly a column's name, or else that text with its braces."""
    key = key_of(name)
    similar = [at for at, column in enumerate(table.columns) if key_of(column) == key]
    if name == "index":
        if similar and any(row[similar[0]] != str(position) for position, row in enumerate(table.rows)):
            raise BadInput(
                f"{{index}} could be the task's index or the column {quoted(table.columns[similar[0]])}."
                " Spell it as the column is spelled, or rename the column."
            )
        return INDEX
    if len(similar) == 1:
        return similar[0]
    if similar or re.fullmatch(COLUMN_LIKE, name):
        whole, part = ("grid", "parameter") if is_grid else ("table", "column")
        raise BadInput(
            f"the {whole} has no {part} {quoted(name)}. Its {part}s are: {printable(', '.join(table.columns))[:200]}.\n"
            f"To pass the braces on as they are, double them: {{{{{printable(name[:60])}}}}}."
        )
    return f"{{{name}}}"


def _word(pieces: _Pieces) -> Word:
    """Convert the pieces of one argument into the form that a recipe holds."""
    return [to_bytes(piece) if isinstance(piece, str) else piece for piece in pieces if piece != ""]
