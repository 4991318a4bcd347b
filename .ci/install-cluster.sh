#!/usr/bin/env bash
# Real launchers and schedulers, oneCCL's CPU library, and an IPEX that does not match torch.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get install -y -qq --no-install-recommends \
  openssh-server pdsh iproute2 mpich munge slurmctld slurmd slurm-client
# Later CPU wheels of oneCCL lack the library.
[ -e .tools/oneccl/lib/libccl.so ] ||
  .venv/bin/pip install -q --ignore-installed --prefix .tools/oneccl \
    oneccl-cpu==2021.16.2 oneccl-cpu-devel==2021.16.2
[ -d .tools/ipex-2.8/intel_extension_for_pytorch ] ||
  .venv/bin/pip install -q --no-deps --no-compile --target .tools/ipex-2.8 \
    intel-extension-for-pytorch==2.8.0
