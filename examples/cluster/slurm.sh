#!/usr/bin/env bash
# From the repository's root, with its virtual environment active:
#
#     sbatch examples/cluster/slurm.sh [options of train.py]
#
# Ask for one task for each device: four Max 1550 cards are eight. Add your site's partition,
# account and, if it counts GPUs, --gpus-per-node. Never use --gpus-per-task, which hides a rank's
# peers from oneCCL.
#SBATCH --job-name=ds_xpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

export DS_XPU_BIND_CPUS=1

# ds_xpu works out each rank's number and device, and where rank 0 is, from Slurm's variables.
srun --kill-on-bad-exit=1 --cpu-bind=none \
  python examples/train.py --deepspeed_config examples/configs/zero3.json "$@"
