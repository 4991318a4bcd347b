#!/usr/bin/env bash
# icpx 2025.3, the runtimes that torch 2.12 and 2.13 pin, and the first without OpenCL's headers.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .tools/icpx/bin/icpx ] ||
  micromamba create -y -q -p "$PWD/.tools/icpx" -c conda-forge dpcpp_impl_linux-64=2025.3.2
for version in 2025.3.2 2026.0.0 2026.1.1; do
  prefix=.tools/sycl-${version%.*}
  [ -e "$prefix/lib/libintelocl.so" ] ||
    .venv/bin/pip install -q --ignore-installed --prefix "$prefix" \
      "intel-sycl-rt==$version" "intel-opencl-rt==$version"
done
