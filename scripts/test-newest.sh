#!/usr/bin/env bash
# Compares our step with the stock one on the newest DeepSpeed and torch, whatever the bound says.
# It works on a copy of this checkout, in a venv of its own. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

git ls-files -z | xargs -0 cp --parents --target-directory="$copy"
cd "$copy"
sed -i 's/\("deepspeed>=[0-9.]*\),<=[0-9.]*"/\1"/' pyproject.toml
"${PYTHON:-python3}" -m venv .venv
scripts/install-newest-torch.sh
.venv/bin/pip install --quiet --no-compile --editable '.[host,dev]'
.venv/bin/pip list 2>/dev/null | grep -E '^(deepspeed|torch) '

# The simulated device needs torch's CPU build. On another, only the host devices' tests run.
.venv/bin/python -m pytest -n 2 --dist loadgroup --all -m 'not other_versions' \
  tests/zero tests/upstream tests/patches tests/accelerator tests/cluster/test_loopback.py "$@"
