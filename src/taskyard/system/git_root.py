"""Find the git work tree that holds a folder, without starting git. Every submission asks, so this imports little."""

import os


def find_root(folder: bytes) -> bytes | None:
    """Return the real path of the top folder of the work tree that holds a folder, or None.

    A repository in the home folder itself holds dotfiles, and is no project. Its untracked files include private keys.
    """
    folder = os.path.realpath(folder)
    while folder != b"/":
        if os.path.exists(folder + b"/.git/HEAD") or os.path.isfile(folder + b"/.git"):
            return None if folder == os.path.realpath(os.path.expanduser(b"~")) else folder
        folder = os.path.dirname(folder)
    return None
