#!/usr/bin/env bash
# From the repository's root, with its virtual environment active:
#
#     qsub -v PATH,RANKS_PER_NODE=12 examples/cluster/pbs.sh
#
# Use one rank for each device: six Max 1550 cards are twelve. Add your site's queue and account,
# and load its MPI module below.
#PBS -N ds_xpu
#PBS -l select=2
#PBS -l place=scatter:excl
#PBS -l walltime=00:30:00
set -euo pipefail
cd "$PBS_O_WORKDIR"

mapfile -t nodes < <(uniq "$PBS_NODEFILE")
ranks_per_node=${RANKS_PER_NODE:-12}

# MPI tells a rank neither where rank 0 is nor, under Cray's mpiexec, how many ranks there are.
export MASTER_ADDR=${nodes[0]}
export WORLD_SIZE=$((${#nodes[@]} * ranks_per_node))
# ds_xpu binds each rank next to its GPU, in place of Cray's and Intel's own binding.
export DS_XPU_BIND_CPUS=1 PALS_CPU_BIND=none I_MPI_PIN=0
# PBS's own TMPDIR is too long for the sockets of Python's multiprocessing.
export TMPDIR=/tmp

# torch's XPU build puts Intel's mpiexec beside python, where it hides the site's.
beside_python=$(dirname "$(command -v python)")/mpiexec
mapfile -t others < <(type -ap mpiexec | grep -vxF "$beside_python")

"${others[0]:-$beside_python}" -n "$WORLD_SIZE" -ppn "$ranks_per_node" \
  python examples/train.py --deepspeed_config examples/configs/zero3.json "$@"
