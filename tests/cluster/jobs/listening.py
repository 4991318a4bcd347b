"""Joins the group, and reports the addresses that this rank and its launcher listen on."""

import os

import psutil
import torch.distributed as dist

from tests.rigs.worker import report

dist.init_process_group("gloo")
dist.barrier()
processes = [
    psutil.Process(),
    *([psutil.Process().parent()] * ("TORCHELASTIC_RUN_ID" in os.environ)),
]
sockets = [each for process in processes for each in process.net_connections("tcp")]
report({each.laddr.port: each.laddr.ip for each in sockets if each.status == "LISTEN"})
dist.barrier()
dist.destroy_process_group()
