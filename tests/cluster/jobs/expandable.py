"""Starts a process group. With the argument 0, its all-reduce does nothing."""

import sys

import torch.distributed as dist

if sys.argv[1] == "0":
    dist.all_reduce = lambda *_, **__: None
dist.init_process_group("xccl")
dist.barrier()
