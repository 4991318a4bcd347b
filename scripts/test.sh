#!/usr/bin/env bash
# Installs ds_xpu and its test tools into .venv, and runs the tests. Arguments go to pytest:
#
#   scripts/test.sh tests/ops     one folder
#   scripts/test.sh --all         also the slow rigs and long runs
#   scripts/test.sh --cluster     also start sshd, MPI and Slurm, as root
#   scripts/test.sh --huge        also tensors past 2^31 elements
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh dev
# Tests that share a launch are grouped, so that it runs in one worker: see tests/conftest.py.
exec .venv/bin/python -m pytest -n 2 --dist loadgroup --durations=25 "$@"
