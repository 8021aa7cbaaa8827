"""Parse the #SBATCH directives of a script."""

import re

from taskyard.model.errors import BadInput
from taskyard.model.text import quoted
from taskyard.slurm.options import Grammar, no_more, several_components, unsupported

# What editors and web pages put in place of - " and a space.
_TYPOGRAPHY = r"(?:^|[ \t=])([\u2010-\u2015\u2212\u2018\u201c\u201e])|([\u00a0\u200b\u202f])"


def read(script: str, name: str, grammar: Grammar) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the options in a script's directives, and notices about #SBATCH lines that Slurm takes for comments."""
    if not script.startswith("#!"):
        cause = "is empty" if not script.strip() else "does not begin with #!"
        raise BadInput(f"{name} {cause}. Make #!/bin/bash its very first line, or use --wrap.")
    options: list[tuple[str, str]] = []
    notices: dict[str, str] = {}
    in_head = True
    for number, line in enumerate(script.split("\n"), 1):
        bare = line.lstrip()
        if in_head and line.startswith("#SBATCH"):
            try:
                found, others = grammar.parse(_words(line.removeprefix("#SBATCH")))
                if others[:1] in (["hetjob"], ["packjob"]):
                    raise several_components()
                no_more(others)
            except BadInput as error:
                raise BadInput(f"{name}, line {number}: {error}") from None
            options += found
        elif bare.startswith("#SBATCH"):
            cause = "is indented" if in_head else "comes after the first command"
            notices.setdefault(cause, f"{name}, line {number}: this #SBATCH {cause}, so as in Slurm it is a comment")
        elif bare and not bare.startswith("#"):
            in_head = False
            if "<<" in bare:  # the directives of a here-document belong to another script
                break
    return options, list(notices.values())


def check_not_foreign(script: str, name: str) -> None:
    """Refuse a script with #PBS, #BSUB or #SLURM directives, which Slurm would translate and Taskyard cannot."""
    for line in script.split("\n"):
        if found := re.match(r"#(PBS|BSUB|SLURM)\s+-", line):
            raise unsupported(f"the #{found[1]} lines of {name}", "Write them as #SBATCH, or add --ignore-pbs.")
        if line.strip() and not line.lstrip().startswith("#"):
            return


def _words(line: str) -> list[str]:
    """Split a directive into words.

    Quotes group, a backslash escapes, any other # begins a comment, and nothing expands.
    """
    words: list[str] = []
    word: list[str] | None = None
    quote, escaped, end = "", False, len(line)
    for at, character in enumerate(line):
        if character in " \t\r" and not quote:
            if word is not None:
                words.append("".join(word))
            word, escaped = None, False
            continue
        if character == "#" and not quote and not escaped:
            end = at
            break
        word = word or []
        if escaped:
            word.append(character)
        elif character == quote or (character in "'\"" and not quote):
            quote = "" if quote else character
        elif character != "\\":
            word.append(character)
        escaped = character == "\\" and not escaped
    if odd := re.search(_TYPOGRAPHY, re.sub(r"\"[^\"]*\"|'[^']*'", "", line[:end])):
        character = odd[1] or odd[2]
        raise BadInput(
            f'{quoted(character)} (U+{ord(character):04X}) is a typographic character. Type a plain -, " or space.'
        )
    if quote:
        raise BadInput(f"its {quote} is never closed. Add the other one.")
    return words + ([] if word is None else ["".join(word)])
