#!/usr/bin/env bash
# What the report's tests break: Level Zero loaders old (Debian's) and new (conda-forge's).
# They also use the SYCL runtimes from install-kernels.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get install -y -qq --no-install-recommends libze1 libze-dev intel-opencl-icd
[ -e .tools/level-zero/lib/libze_loader.so.1 ] ||
  micromamba create -y -q -p "$PWD/.tools/level-zero" -c conda-forge level-zero=1.33
