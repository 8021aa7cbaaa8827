#!/bin/sh
# Usage: demo.sh VENV
# Hashes Python's own library, one task for each file, with a server that lasts as long as this script.
set -eu

PATH=$(cd "$1/bin" && pwd):$PATH
folder=$(mktemp -d "${TMPDIR:-/tmp}/taskyard-demo.XXXXXX")
folder=$(cd "$folder" && pwd)
unset TASKYARD_SERVER TASKYARD_JOB_ID
export TASKYARD_HOME="$folder/home"

clean_up() {
    trap '' INT TERM HUP PIPE
    said=$(taskyard server stop --kill 2>&1) || true
    cd /
    rm -rf "$folder"
    printf '\n%s\n' "$said" >&2
}
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 141' PIPE
trap 'exit 143' TERM

show() {
    printf '\n$ %s\n' "$*"
    eval "$*"
}

cd "$folder"
library=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
find "$library/" -name site-packages -prune -o -name '*.py' -type f -print | sort >files.txt
echo "files.txt names the $(wc -l <files.txt) modules in $library"

# A start that is cut short could bring the server up after the clean-up.
(trap '' INT TERM HUP && show taskyard server start)
show 'taskyard run --each files.txt --keep-order -- sha256sum {} > sums.txt'
show head -n 3 sums.txt
show taskyard ls
show taskyard workers

if ! tr '\n' '\0' <files.txt | xargs -0 sha256sum | cmp -s - sums.txt; then
    echo "error: the sums differ from those that sha256sum gives by itself." >&2
    exit 1
fi
printf '\nAll %s sums equal those that sha256sum gives by itself.\n' "$(wc -l <sums.txt)"
echo "To go on: . $1/bin/activate, and follow docs/getting-started/quickstart.md"
