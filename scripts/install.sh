#!/bin/sh
# Usage: install.sh VENV PIP-ARGUMENTS...
# Makes the virtual environment with $PYTHON unless it exists, and installs into it unless that is done. Needs no root.
set -eu
trap 'exit 143' TERM  # make signals only this shell, which would otherwise leave its command running

venv=$1
shift
python=${PYTHON:-python3}

fail() {
    printf 'error: %s\n%s\n' "$1" "$2" >&2
    exit 1
}

check_python() {
    remedy="Install Python 3.11 or newer, and name it: make PYTHON=python3.11 demo"
    version=$("$python" -c 'import platform; print(platform.python_version())' 2>/dev/null) ||
        fail "cannot run $python." "$remedy"
    case $version in
        2.* | 3.[0-9].* | 3.10.*) fail "$python is Python $version, which is too old for Taskyard." "$remedy" ;;
    esac
}

# Debian and Ubuntu package ensurepip apart. Their pip can be unpacked without root.
pip_from_apt() {
    apt=$(cd "$venv" && pwd)/apt
    mkdir -p "$apt"
    sh "$(dirname "$0")/unpack.sh" "$apt" python3-pip-whl || return 1
    set -- "$apt"/usr/share/python-wheels/pip-*.whl
    "$venv/bin/python" "$1/pip" install --quiet --no-index "$1" && rm -r "$apt"
}

has_pip() {
    "$venv/bin/python" -c 'import pip' 2>/dev/null
}

if ! has_pip; then
    check_python
    echo "Making the virtual environment $venv" >&2
    "$python" -m venv --without-pip "$venv"
    "$venv/bin/python" -m ensurepip --default-pip >/dev/null 2>&1 ||
        "$python" -m pip --python "$venv/bin/python" install --quiet pip >/dev/null 2>&1 ||
        pip_from_apt ||
        fail "$python has no pip, and none could be fetched." \
            "Install the package python3-venv, or name another Python: make PYTHON=/path/to/python3 demo"
fi

# The checkout's path is part of the stamp, since an editable install points at it.
stamp=$venv/installed-$({ pwd -P; echo "$@"; cat pyproject.toml scripts/versions.txt; } | cksum | cut -d ' ' -f 1)
if [ ! -e "$stamp" ]; then
    echo "Installing into $venv: pip install $*" >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    touch "$stamp"
fi

# pip compiles what it copies, but not an editable install. Where PYTHONDONTWRITEBYTECODE is set, or the checkout is
# read-only to a test's account, every process would compile the source again, which doubles its start-up time.
case " $* " in
    *" --editable "*) "$venv/bin/python" -m compileall -qq src || true ;;  # Python reports a syntax error later
esac
