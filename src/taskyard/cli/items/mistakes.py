"""Notice the mistakes that are easy to make in a submission, and that the server cannot tell from intent."""

import os
import re
import select
import stat
from collections.abc import Iterator

from taskyard.model.command.service import PORT_PLACEHOLDER
from taskyard.model.command.spec import JobSpec, item_source
from taskyard.model.errors import BadInput
from taskyard.model.text import from_bytes, printable, quoted

_ITEM_PLACEHOLDER = r"(?<![$^@{])\{(?:\.|/|/\.|//)?\}"
_NAMED_PLACEHOLDER = r"(?:^|(?<==))\{[^\W\d]\w*\}$"
_DESCRIPTOR = r"(?:^|=)(/(?:dev|proc/self)/fd/(?![012]$)[0-9]+)$"
_USE_BRACES_THEMSELVES = r"\b(?:find|fd|xargs|parallel|sem|rush|fzf|jq|yq|taskyard)\b"


def check_items_are_given(spec: JobSpec) -> None:
    """Refuse `cat list | taskyard run -- echo {}`, which would run once with the braces as they are."""
    if (placeholder := _unfilled_placeholder(spec, _ITEM_PLACEHOLDER)) and _has_piped_input():
        raise BadInput(
            f"the command has {placeholder}, and nothing says what the items are.\n"
            "For one task for each line of the input, add --each -. To pass the braces on, add --verbatim."
        )


def doubts(spec: JobSpec) -> Iterator[str]:
    """Yield a warning for each thing in a submission that is allowed, but is probably a mistake.

    Wrong placeholders raise an error here, before a server is started.
    """
    program = spec.command if spec.script is None else []
    if len(program) == 1 and " " in program[0] and not os.path.exists(os.path.join(spec.cwd, *program)):
        yield f"{quoted(spec.command[0])} is taken as the name of one program. For a shell command, use --shell."
    if {":::", "::::"} & set(program) and os.path.basename(program[0]) != "parallel":
        yield "what follows ::: is passed on as it is. For one task per item, use --grid or pipe them to --each -."
    if descriptor := _own_descriptor(spec.command):
        yield (
            f"{descriptor} is open only in this shell, so the task cannot use it."
            " For <(...), put the whole command in quotes after --shell."
        )
    if placeholder := _unfilled_placeholder(spec, _ITEM_PLACEHOLDER):
        yield f"{placeholder} stays as it is. For one task for each item, add --each FILE, --each - or --array RANGE."
    elif placeholder := _unfilled_placeholder(spec, _NAMED_PLACEHOLDER):
        source = (
            "--array RANGE or --each FILE"
            if placeholder == "{index}"
            else "--grid NAME=VALUES, --table FILE or --table -"
        )
        yield f"{quoted(placeholder)} stays as it is. To fill it in for each task, add {source}."
    if item_source(spec) in (None, "commands"):
        return
    from taskyard.model.command.placeholders import compile_job, placeholder_in, uses_placeholder

    recipe, _ = compile_job(spec)
    if spec.array is None and spec.script is None and not spec.verbatim and not uses_placeholder(recipe):
        example = f"{{{printable(from_bytes(recipe.columns[0]))}}}" if recipe.columns else spec.placeholder
        yield f"the command has no placeholder such as {example}, so its tasks see their item only in $TASKYARD_ITEM"
    elif spec.grid and spec.script is None and not spec.verbatim:
        used = {*recipe.shell_variables.values(), *(part for word in recipe.words for part in word)}
        for name in [name for at, name in enumerate(spec.grid) if at not in used][:3]:
            yield f"the command has no {{{name}}}, so its tasks see that parameter only in $TASKYARD_ITEM"
    if foreign := re.search(r"(?<!\$)\{(#|%)\}", spec.shell or " ".join(program)):
        yield f"{foreign[0]} stays as it is. The placeholders are {{}}, {{.}}, {{/}}, {{/.}}, {{//}} and {{index}}."
    for option, text in (("--cwd", spec.cwd), *(("--env", value) for value in spec.env.values())):
        if unfilled := placeholder_in(text, spec):
            yield f"{unfilled} is filled in only in the command, and stays as it is in {option}"
    if padded := next((item for item in spec.each or () if item.endswith((" ", "\t"))), None):
        yield f"the item {quoted(padded)} ends in white space, which the command gets too"


def _own_descriptor(command: list[str]) -> str | None:
    """Return an argument's path to a descriptor that this process has inherited, as from process substitution."""
    matches = (re.search(_DESCRIPTOR, word) for word in command if "/fd/" in word)
    return next((match[1] for match in matches if match and os.path.exists(match[1])), None)


def _unfilled_placeholder(spec: JobSpec, pattern: str) -> str | None:
    """Return text that looks like a placeholder in a job that has none, unless the program may well want it."""
    words = spec.command if spec.shell is None else [spec.shell]
    if spec.service:
        words = [word.replace(PORT_PLACEHOLDER, "") for word in words]
    if spec.verbatim or item_source(spec) or spec.nodes or spec.parts or not any("{" in word for word in words):
        return None
    if re.search(_USE_BRACES_THEMSELVES, " ".join(words)):
        return None
    from taskyard.model.command.interpreters import code_in

    code = list(code_in(words, "", ())) if spec.shell is None else []
    programs = {each.word for each in code if not each.is_shell}
    for at, word in enumerate(words):
        is_data = re.search(r"""["']\s*:\s*\{\}|\{\}["']\s*\.format""", word)  # JSON, or Python inside a shell
        if at not in programs and not is_data and (found := re.search(pattern, word)):
            return found[0]
    return None


def _has_piped_input() -> bool:
    """Return whether stdin is a file with content, or a pipe that has input or may yet get some."""
    try:
        status = os.fstat(0)
    except OSError:  # it is closed
        return False
    if not stat.S_ISFIFO(status.st_mode):
        return stat.S_ISREG(status.st_mode) and status.st_size > 0
    poller = select.poll()
    poller.register(0, select.POLLIN)
    return poller.poll(0) != [(0, select.POLLHUP)]
