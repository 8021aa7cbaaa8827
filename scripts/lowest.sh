#!/bin/sh
# Usage: lowest.sh VENV
# Installs the checkout with the lowest version that pyproject.toml allows of each dependency, and of each extra that
# users install. Their own dependencies, and the test tools, get the newest versions that fit. Needs no root.
set -eu
cd "$(dirname "$0")/.."
venv=$1

sh scripts/install.sh "$venv" uv
# Only wheels count, since some projects' first release in a range is a source archive that no longer builds.
"$venv/bin/uv" pip compile --quiet --python "$venv/bin/python" --resolution lowest-direct --only-binary :all: \
    --no-deps --no-header --no-annotate --extra joblib --extra kubernetes --extra postgres --extra ray \
    pyproject.toml >"$venv/lowest.txt"
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode --constraints "$venv/lowest.txt" \
    --editable '.[test-base]'
echo "Testing with $(paste -s -d ' ' "$venv/lowest.txt")" >&2
