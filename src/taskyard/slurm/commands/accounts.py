"""`sacctmgr` and `sshare`. Workflow tools ask them whether an account is valid, and Taskyard has no accounts."""

from taskyard.slurm.options import notify, unsupported

_NO_ACCOUNTS = "Taskyard has no accounts. `taskyard queues` shows its shares and limits."


def sacctmgr(words: list[str]) -> int:
    """Answer a query with an empty list and a notice, and refuse any change."""
    if not {"list", "show"} & {word.lower() for word in words}:
        raise unsupported("changes with sacctmgr", "Set queues and their limits with `taskyard config`.")
    notify("sacctmgr", _NO_ACCOUNTS)
    return 0


def sshare(words: list[str]) -> int:
    """Print a notice that there are no accounts, and succeed."""
    notify("sshare", _NO_ACCOUNTS)
    return 0
