"""`sacctmgr` and `sshare`. Workflow tools ask them whether an account is valid, and Taskyard has no accounts."""

from taskyard.slurm.options import tell, unsupported

_NO_ACCOUNTS = "Taskyard has no accounts. `taskyard queues` shows its shares and limits."


def sacctmgr(words: list[str]) -> int:
    if not {"list", "show"} & {word.lower() for word in words}:
        raise unsupported("changes with sacctmgr", "Set queues and their limits with `taskyard config`.")
    tell("sacctmgr", _NO_ACCOUNTS)
    return 0


def sshare(words: list[str]) -> int:
    tell("sshare", _NO_ACCOUNTS)
    return 0
