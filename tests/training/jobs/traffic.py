"""Two ways to count the bytes that this rank sends to ranks of other nodes."""

import os
import socket
import struct

import psutil
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# Where `tcpi_bytes_sent` lies in Linux's `struct tcp_info`.
BYTES_SENT = struct.Struct("200xQ")


def on_another_node(rank):
    ranks_per_node = int(os.environ["LOCAL_SIZE"])
    return rank // ranks_per_node != dist.get_rank() // ranks_per_node


class Payload(TorchDispatchMode):
    """What the collectives have to deliver, were each rank to send straight to each other one.

    The figure does not depend on a library's algorithms. An unknown collective raises KeyError.
    """

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(given["process_group"]))
            per_peer = {
                "_allgather_base_": lambda: given["input_tensor"].nbytes,
                "_reduce_scatter_base_": lambda: given["input_tensor"].nbytes / len(ranks),
                "alltoall_base_": lambda: given["input"].nbytes / len(ranks),
                "allreduce_": lambda: 2 * given["tensors"][0].nbytes / len(ranks),
                "barrier": lambda: 0,
            }[op._opname]()
            self.bytes += per_peer * sum(map(on_another_node, ranks))
        return op(*args, **(kwargs or {}))


class Wire:
    """What the kernel says went through gloo's sockets. Every rank must make one at once."""

    def __init__(self):
        own = [each for each in psutil.Process().net_connections("tcp") if each.raddr]
        ends = [None] * dist.get_world_size()
        dist.all_gather_object(ends, {(each.raddr.port, each.laddr.port) for each in own})
        remote = set().union(*(ends[rank] for rank in range(len(ends)) if on_another_node(rank)))
        self._descriptors = [
            each.fd for each in own if (each.laddr.port, each.raddr.port) in remote
        ]

    def bytes_sent(self):
        return sum(map(_bytes_sent, self._descriptors))


def _bytes_sent(descriptor):
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_SENT.size)
    return BYTES_SENT.unpack(info)[0]
