#!/usr/bin/env bash
# Real launchers and schedulers, the oneCCL that torch pins, and an IPEX that does not match torch.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get install -y -qq --no-install-recommends \
  openssh-server pdsh iproute2 mpich munge slurmctld slurmd slurm-client
# It runs on the SYCL runtime and the Level Zero loader of install-report.sh.
[ -e .tools/oneccl-2022/lib/libccl.so.1 ] ||
  .venv/bin/pip install -q --no-deps --no-compile --ignore-installed --prefix .tools/oneccl-2022 \
    oneccl==2022.0.0 oneccl-devel==2022.0.0 impi-rt==2021.18.0
[ -d .tools/ipex-2.8/intel_extension_for_pytorch ] ||
  .venv/bin/pip install -q --no-deps --no-compile --target .tools/ipex-2.8 \
    intel-extension-for-pytorch==2.8.0
