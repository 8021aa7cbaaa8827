"""Find which of a command's arguments are code, from a table of shells, interpreters and remote commands."""

import posixpath
import re
from collections.abc import Container, Iterator

import msgspec

from taskyard.model.command.shell_syntax import DERIVED, DERIVED_FILE, UNKNOWN, has_item


class Code(msgspec.Struct):
    """Text that a program will evaluate as code."""

    program: str  # the name of that program
    text: str
    is_shell: bool  # the text is a shell script, which can be searched in turn
    word: int | None = None  # its position in the command, if it is exactly one word
    arguments: list[str] = []  # what a shell script gets as $0, $1 and so on


class _Language(msgspec.Struct):
    """How an interpreter is given code. Each pattern matches the start of an option."""

    code_option: str  # its value is code, as for python -c
    value_option: str = "(?!)"  # takes the next word, which is not code
    file_option: str = "(?!)"  # names the code to run, so that no operand is code
    operand_is_code: bool = False  # the first operand is code, as for awk, and not a file name


_BOURNE_SHELLS = frozenset(("sh", "bash", "dash", "ash", "rbash"))
_SHELLS = _BOURNE_SHELLS | {"ksh", "mksh", "zsh", "yash", "posh", "csh", "tcsh", "fish"}
_SHELL_VALUE_OPTION = r"[-+][A-Za-z]*[oO]|--rcfile|--init-file"
_AWK = _Language("-e|--source=?", "-[vF]$|--assign$|--field-separator$", "-f|--file", operand_is_code=True)
_PYTHON = _Language("-[bBdEiIOPqsSuv]*c", "-[WX]$", "-[bBdEiIOPqsSuv]*m")
_LANGUAGES = {
    **dict.fromkeys(("python", "pypy", "ipython"), _PYTHON),
    **dict.fromkeys(("awk", "gawk", "mawk", "nawk"), _AWK),
    **dict.fromkeys(("node", "nodejs", "bun"), _Language("-pe|-[ep]|--eval=?|--print=?", "-r$|--require$")),
    **dict.fromkeys(("perl", "ruby"), _Language("-[0-9alnpsw]*[eE]", "-[Ir]$")),
    **dict.fromkeys(("R", "Rscript", "lua", "luajit", "gnuplot"), _Language("-e", file_option="-f$|--file")),
    "julia": _Language("-[eE]|--eval=?|--print=?", "-[tpJL]$|--threads$"),
    "php": _Language("-[rBRE]", "-d$", "-f"),
    "octave": _Language("--eval=?"),
    "matlab": _Language("-batch|-r$", "-sd$|-logfile$"),
    "sed": _Language("-[nrEsuz]*e|--expression=?", "-l$", "-[nrEsuz]*f|--file", operand_is_code=True),
    **dict.fromkeys(("tclsh", "expect", "pwsh"), _Language("-[cC](?:ommand)?$")),
}
_SQL_CLIENTS = {"psql": "-[AtqX]*c|--command=?", "mysql": "-[BNs]*e|--execute=?", "mariadb": "-[BNs]*e|--execute=?"}
# These hand the value of an option to a shell.
_SHELL_OPTIONS = {
    **dict.fromkeys(("su", "runuser", "sg", "flock", "script"), "-[a-z]*c$|--(?:session-)?command=?"),
    "sbatch": "--wrap=?",
    "taskyard": "--shell=?",
    "env": "-[iv]*S|--split-string=?",
    "nix-shell": "--run$",
}
# These join their arguments, and hand the result to a shell.
_JOINING_BUILTINS = frozenset(("eval", "trap", "alias"))
_JOINERS = frozenset(("watch", "parallel", "sem", "tmux", "pdsh", "clush", "hyperfine"))
_SSH_VALUE_OPTION = "-[46AaCfGgKkMNnqsTtVvXxYy]*[BbcDEeFIiJLlmOoPpQRSWw]"
# These never run one of their arguments, even one that is named like an interpreter.
_TAKE_ONLY_DATA = frozenset(("echo", "printf", "grep", "egrep", "rg", "cp", "mv", "ln", "ls", "cat", "wc", "rsync"))
_TRANSPARENT_WRAPPERS = frozenset(("env", "timeout", "nice", "ionice", "nohup", "time", "stdbuf", "setsid", "taskset"))
_LIKELY_CODE_OPTION = r"-[a-z]?[ce]$|-ex$|--(?:eval|command|execute|exec)(?:=|$)"
_MOST_OPTIONS = 100


def program_name(word: str) -> str:
    """Return the name without its folder and version, so that /usr/bin/python3.12 is python."""
    return word.rpartition("/")[2].rstrip("0123456789.")


def script_of_shell(words: list[str]) -> int | None:
    """Return the position of the script in a command like `sh -c SCRIPT`, if that shell gets the task's variables."""
    for at, word in enumerate(words):
        if (name := program_name(word)) in _BOURNE_SHELLS:
            return next((code.word for code in _in_shell(words, at, "", ())), None)
        is_setting = at > 0 and re.fullmatch(r"(?s)\w+=.*|[0-9][\w.,-]*|-[cekno]\w*|--(?:signal|kill-after)=.*", word)
        if name not in _TRANSPARENT_WRAPPERS and not is_setting:
            break
    return None


def code_in(words: list[str], stdin: str, files: Container[str]) -> Iterator[Code]:
    """Yield the code that the command gives to interpreters. `files` are those that may contain the item."""
    if not words or program_name(words[0]) in _TAKE_ONLY_DATA:
        return
    if words[0] in (".", "source") and len(words) > 1:
        yield Code(words[0], _content(words[1], stdin, files), is_shell=True, arguments=words[2:])
    elif "/" in words[0] and posixpath.normpath(words[0]) in files:
        yield Code(words[0], DERIVED, is_shell=True)
    known: set[int | None] = set()
    for at, word in enumerate(words):
        for code in _in_program(program_name(word), words, at, stdin, files):
            known.add(code.word)
            yield code
    # For any other program, the argument of an option like -c is taken for code if it looks like more than a name.
    for at, text in _option_values(words, 0, _LIKELY_CODE_OPTION):
        if at not in known and has_item(text) and (re.search(r"[\s(;]", text) or UNKNOWN in words[at - 2 : at]):
            yield Code("the program that has it after an option like -c", text, is_shell=False)


def _in_program(name: str, words: list[str], at: int, stdin: str, files: Container[str]) -> Iterator[Code]:
    """Yield the code that the program at `words[at]` would evaluate, if it is a known one."""
    if name in _SHELLS:
        yield from _in_shell(words, at, stdin, files)
    elif name in _LANGUAGES:
        yield from _in_language(name, words, at, stdin, files)
    elif name in _SHELL_OPTIONS:
        yield Code(name, stdin if name in ("su", "sbatch") else "", is_shell=True)
        for position, text in _option_values(words, at, _SHELL_OPTIONS[name]):
            yield Code(name, text, is_shell=True, word=position)
    elif name in _SQL_CLIENTS:
        for position, text in list(_option_values(words, at, _SQL_CLIENTS[name])) or [(at, stdin)]:
            yield Code(name, text, is_shell=False, word=position)
    elif name in ("sqlite", "duckdb"):
        statements = words[_first_operand(words, at, "-cmd|-separator|-init") + 1 :]
        yield Code(name, "\n".join(statements) or stdin, is_shell=False)
    elif name in ("ssh", "rsh", "autossh"):
        host = _first_operand(words, at, _SSH_VALUE_OPTION)
        remote = _first_operand(words, host, _SSH_VALUE_OPTION)
        yield Code(name, " ".join(words[remote:]) or stdin, is_shell=True)
        yield Code(name, " ".join(word for word in words[at:remote] if "command" in word.lower()), is_shell=True)
    elif _joins_arguments(name, words, at):
        yield Code(name, " ".join(words[at + 1 :]) or stdin, is_shell=True)
    elif name in ("at", "batch") and at == 0:
        yield Code(name, stdin, is_shell=True)
    elif name == "make":  # it expands the values of variables, and pastes them into its recipes
        yield Code(name, " ".join(word for word in words[at:] if "=" in word), is_shell=True)


def _joins_arguments(name: str, words: list[str], at: int) -> bool:
    """Return whether the program at `words[at]` joins its arguments and runs them as a shell command.

    These names are also common values, as in `--mode eval`, so what comes before them counts.
    """
    before = words[at - 1] if at else "command"
    if name in _JOINING_BUILTINS:
        return before in ("command", "builtin") or (at < _MOST_OPTIONS and all("=" in word for word in words[:at]))
    if name == "sudo":
        return words[at + 1 : at + 2] in (["-s"], ["-i"])
    return name in _JOINERS and not re.fullmatch(r"--[\w-]+", before)


def _in_shell(words: list[str], at: int, stdin: str, files: Container[str]) -> Iterator[Code]:
    """Yield the script that the shell at `words[at]` would run: from -c, its input or a file."""
    name, operand = program_name(words[at]), _first_operand(words, at, _SHELL_VALUE_OPTION, signs="-+")
    letters = "".join(word for word in words[at + 1 : operand] if re.fullmatch(r"-[A-Za-z]+", word))
    if "c" in letters and operand < len(words):
        yield Code(name, words[operand], is_shell=True, word=operand, arguments=words[operand + 1 :])
    elif "s" in letters or operand >= len(words):
        yield Code(name, stdin, is_shell=True, arguments=words[operand:])
    else:
        yield Code(name, _content(words[operand], stdin, files), is_shell=True)


def _in_language(name: str, words: list[str], at: int, stdin: str, files: Container[str]) -> Iterator[Code]:
    """Yield the code that the interpreter at `words[at]` would run: from an option, its input or a file."""
    language, has_code, position = _LANGUAGES[name], False, at + 1
    while position < min(len(words), at + _MOST_OPTIONS):
        word = words[position]
        if value := _value_of(words, position, language.code_option):
            has_code, (position, text) = True, value
            yield Code(name, text, is_shell=False, word=position)
            if language is _PYTHON:  # what follows is for the code
                return
        elif re.match(language.file_option, word):
            return
        elif re.match(language.value_option, word):
            position += 1
        elif word == "-" or not word.startswith("-"):
            if not has_code:
                text = word if language.operand_is_code else _content(word, stdin, files)
                yield Code(name, text, is_shell=False, word=position)
            return
        position += 1
    if not has_code:
        yield Code(name, stdin, is_shell=False)


def _content(path: str, stdin: str, files: Container[str]) -> str:
    """Return what is known of the content of a file that is run."""
    if path in ("-", "/dev/stdin"):
        return stdin
    return DERIVED * (DERIVED_FILE in path or (posixpath.normpath(path) in files and not has_item(path)))


def _first_operand(words: list[str], at: int, value_option: str, signs: str = "-") -> int:
    """Return the position of the first word after `at` that is neither an option nor an option's value."""
    position = at + 1
    while position < len(words) and words[position].startswith(tuple(signs)):
        position += 2 if re.fullmatch(value_option, words[position]) else 1
    return position


def _option_values(words: list[str], at: int, option: str) -> Iterator[tuple[int, str]]:
    """Yield the position and text of the value of each option after `at` that matches the pattern."""
    return filter(None, (_value_of(words, position, option) for position in range(at + 1, len(words))))


def _value_of(words: list[str], position: int, option: str) -> tuple[int, str] | None:
    """If this word is the option, return the position and text of its value, which may be attached to it."""
    if not (match := re.match(option, words[position])):
        return None
    if attached := words[position][match.end() :]:
        return position, attached
    return (position + 1, words[position + 1]) if position + 1 < len(words) else None
