#!/usr/bin/env bash
# The oneCCL that torch pins. It runs on the SYCL runtime and the Level Zero loader of
# install-report.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -e .tools/oneccl-2022/lib/libccl.so.1 ] ||
  .venv/bin/pip install -q --no-deps --no-compile --ignore-installed --prefix .tools/oneccl-2022 \
    oneccl==2022.0.0 oneccl-devel==2022.0.0 impi-rt==2021.18.0
