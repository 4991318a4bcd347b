#!/usr/bin/env bash
# The simulated device needs a CPU build of torch, and only conda-forge has one of every release.
# It comes with its own Python. Intel's runtime goes in a venv on top, apart from conda's libraries.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$PWD/.tools/torch-newest-cpu

[ ! -x "$target/venv/bin/pytest" ] || exit 0
pinned=$(sed -n 's/^TORCH_VERSION=//p' scripts/install.sh)
micromamba create -y -q -p "$target/conda" -c conda-forge "pytorch>$pinned=cpu*" numpy
"$target/conda/bin/python" -m venv --system-site-packages "$target/venv"
"$target/venv/bin/pip" install -q --editable '.[host,transformers,lightning]' peft hypothesis expecttest \
  pytest-timeout pytest-xdist
