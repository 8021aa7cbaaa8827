"""The jobs of the load. A job's name decides what it runs, so the host can work out what it must produce."""

import hashlib

TASKS = {"command": 1, "array": 4, "calls": 3}  # by the kind of job
_LINES = (1, 300, 5, 20_000)  # the last is enough for arguments and results to be stored as files


def name_of(round_number, number):
    return f"{list(TASKS)[number % len(TASKS)]}-{round_number}-{number}"


def kind_of(name):
    return name.split("-")[0]


def _line_count(name):
    return _LINES[int(name.split("-")[2]) % len(_LINES)]


def script(name, index):
    """Return the shell command of a task. `index` may be a placeholder."""
    return f"echo {name}.{index}; seq {_line_count(name)}; echo end of {name}.{index} >&2"


def argument(name, index):
    """Return what a call is given. It returns that in upper case."""
    return f"{name}.{index}\n".encode() * _line_count(name)


def expected(name, index):
    """Return the digest of a task's stdout and stderr, or of a call's result."""
    if kind_of(name) == "calls":
        return digest(argument(name, index).upper())
    numbers = "".join(f"{number}\n" for number in range(1, _line_count(name) + 1))
    return digest(f"{name}.{index}\n{numbers}".encode(), f"end of {name}.{index}\n".encode())


def digest(*parts):
    return ", ".join(f"{len(part)} bytes with hash {hashlib.sha256(part).hexdigest()[:16]}" for part in parts)
