#!/bin/sh
# Installs what the tests of the ray and kubernetes pools start, and old releases of SQLite, in .venv-engines.
# It runs none of it.
set -eu
cd "$(dirname "$0")/.."
folder=$PWD/.venv-engines

# Ray has an environment of its own, so that its cluster has no Taskyard. Its jobs can reach no index, and find
# Taskyard's dependencies in a folder, with the packages of docs/guides/ray-notebook.md.
# benchmarks/confined_ray.py says what to check before moving the pin.
sh scripts/install.sh "$folder/ray" 'ray[default]==2.61.*'
"$folder/ray/bin/python" -m pip wheel --quiet --disable-pip-version-check --wheel-dir "$folder/wheels" . \
    huggingface-hub numpy onnxruntime 'tokenizers>=1'
rm "$folder"/wheels/taskyard-*

if [ ! -x "$folder/kubernetes/bin/kube-apiserver" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "error: the tests install Kubernetes with micromamba, which is not on PATH. Install that first." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$folder/kubernetes" --override-channels --channel conda-forge \
        kubernetes-server=1.34.3 etcd=3.4.16
fi

"$folder/ray/bin/python" -m tests.store.old_sqlite install
