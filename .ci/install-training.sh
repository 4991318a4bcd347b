#!/usr/bin/env bash
# libaio for NVMe offload, git for the install from a git URL, and two more releases of DeepSpeed:
# the oldest that ds_xpu supports, and one that it does not.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get install -y -qq --no-install-recommends libaio-dev git
oldest=$(sed -n 's/.*"deepspeed>=\([0-9.]*\),.*/\1/p' pyproject.toml)
for version in "$oldest" 0.19.9; do
  [ -d ".tools/deepspeed-$version/deepspeed" ] ||
    .venv/bin/pip install -q --no-deps --target ".tools/deepspeed-$version" "deepspeed==$version"
done
