"""Stands between torch's collectives and the backend, in a job's own process."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

METHODS = ("allreduce", "allgather", "all_gather_single", "reduce_scatter_single", "broadcast")


class Finished(dist.Work):
    def wait(self, timeout=None):
        return True


def through_the_host():
    """gloo's threads let go of a tensor a moment after its collective ends.

    A device's peak memory would then depend on timing, so gloo gets host copies. Every group must
    hold all the ranks.
    """
    on_the_host = dist.new_group(backend="gloo")

    def staged(method):
        def call(group, *args):
            copies = tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), args)
            method(on_the_host, *copies).wait()
            for output, copy in zip(tree_leaves(args[0]), tree_leaves(copies[0]), strict=True):
                output.data.copy_(copy)
            return Finished()

        return call

    for name in METHODS:
        setattr(dist.ProcessGroup, name, staged(getattr(dist.ProcessGroup, name)))
