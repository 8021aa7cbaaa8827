#!/bin/sh
# Usage: peers.sh VENV
# Unpacks Debian's GNU parallel and task-spooler into VENV/peers, unless they are installed. Needs no root.
set -eu
trap 'exit 143' TERM  # make signals only this shell, which would otherwise leave its command running

folder=$(cd "$1" && pwd)/peers
PATH=$PATH:$folder/usr/bin
if command -v parallel >/dev/null && command -v tsp >/dev/null; then
    exit 0
fi
mkdir -p "$folder"
sh "$(dirname "$0")/unpack.sh" "$folder" parallel task-spooler ||
    echo "warning: could not fetch GNU parallel and task-spooler. Install them, or leave them out with --peer." >&2
