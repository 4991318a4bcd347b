#!/usr/bin/env bash
# Real launchers and schedulers, and an IPEX that does not match torch.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get install -y -qq --no-install-recommends \
  openssh-server pdsh iproute2 mpich munge slurmctld slurmd slurm-client
[ -d .tools/ipex-2.8/intel_extension_for_pytorch ] ||
  .venv/bin/pip install -q --no-deps --no-compile --target .tools/ipex-2.8 \
    intel-extension-for-pytorch==2.8.0
