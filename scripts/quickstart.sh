#!/usr/bin/env bash
# Installs ds_xpu into .venv and trains the example: on every Intel GPU, or else on four host ranks.
# Arguments go to examples/train.py, such as --data FILE. MASTER_PORT replaces port 29500.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)

"$repo/scripts/install.sh"
export PATH="$repo/.venv/bin:$PATH"

ranks=$(python -c 'from ds_xpu.settings import host_devices; print(host_devices())')
if [ "$ranks" != 0 ]; then
  echo "DS_XPU_HOST_DEVICES is set: training on $ranks host ranks, on the CPU."
else
  ranks=$(python -c 'import torch; print(torch.xpu.device_count())')
  if [ "$ranks" != 0 ]; then
    echo "Intel GPUs found: $ranks. Training on all of them."
  else
    ranks=4
    export DS_XPU_HOST_DEVICES=$ranks
    echo "torch sees no Intel GPU: training on $ranks host ranks, with the same kernels on the CPU."
    echo "If this machine has one, $repo/.venv/bin/ds_xpu_report says why it is not seen."
  fi
fi

# All ranks are on this machine, whose host name need not resolve.
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
exec deepspeed --num_gpus="$ranks" --master_addr=127.0.0.1 --master_port="${MASTER_PORT:-29500}" \
  "$repo/examples/train.py" --deepspeed_config "$repo/examples/configs/zero2.json" "$@"
