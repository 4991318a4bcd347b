#!/usr/bin/env bash
# Intel's GPU compiler (ocloc), and icpx 2025.3 with the runtime of its generation.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get install -y -qq --no-install-recommends intel-opencl-icd
[ -x .tools/icpx/bin/icpx ] ||
  micromamba create -y -q -p "$PWD/.tools/icpx" -c conda-forge dpcpp_impl_linux-64=2025.3.2
[ -e .tools/sycl-2025.3/lib/libsycl.so.8 ] ||
  .venv/bin/pip install -q --ignore-installed --prefix .tools/sycl-2025.3 \
    'intel-sycl-rt==2025.3.*' 'intel-opencl-rt==2025.3.*'
