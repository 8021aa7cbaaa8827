#!/bin/sh
# Usage, as root: as_account.sh ACCOUNT COMMAND...
# Runs the command as that account, in a copy of the checkout that is its own. The copy keeps its virtual environments.
set -eu

account=$1
shift
home=${TMPDIR:-/tmp}/taskyard-tests-$account

as_account() {
    setpriv --reuid "$account" --regid "$(id -g "$account")" --init-groups env --chdir=/ \
        HOME="$home" USER="$account" LOGNAME="$account" PATH=/usr/local/bin:/usr/bin:/bin "$@"
}

git ls-files -z --cached --others --exclude-standard | tar --create --null --ignore-failed-read --files-from=- |
    as_account sh -euc '
        mkdir -p -m 700 "$HOME"
        [ -O "$HOME" ] || { echo "error: $HOME belongs to another account. Set TMPDIR to another folder." >&2; exit 1; }
        mkdir -p "$HOME/checkout" && cd "$HOME/checkout"
        find . -mindepth 1 -maxdepth 1 ! -name ".venv*" -exec rm -rf {} +
        tar --extract'
as_account env --chdir="$home/checkout" "$@"
