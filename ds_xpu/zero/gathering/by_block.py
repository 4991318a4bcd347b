"""Our gathering. It takes the place of DeepSpeed's hooks, and leaves its partitions as they are."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict, ensure_zero_ordered_dict

from ds_xpu.ops.core.library import never_compiled
from ds_xpu.zero import upstream
from ds_xpu.zero.gathering.block import AVAILABLE, Block, is_held_by_script
from ds_xpu.zero.gathering.finding import find_blocks
from ds_xpu.zero.gathering.limits import Limits, is_reduced_alone
from ds_xpu.zero.gathering.passes import Passes, Site
from ds_xpu.zero.gathering.pool import BlockPool
from ds_xpu.zero.wire.buckets import bucket_size
from ds_xpu.zero.wire.wire import Wire


class _Watched(ZeROOrderedDict):
    """A module's parameters. Code such as a fused loss uses a weight without calling its module."""

    touch: Callable[[Any], None] | None = None

    def __reduce__(self) -> Any:
        """A copy of the model is not the engine's."""
        return dict, (dict(self.items()),)

    def __getitem__(self, key: str) -> Any:
        param: Any = dict.__getitem__(self, key)
        if not torch.compiler.is_compiling() and self.touch:
            self.touch(param)
        return param


class ByBlock(upstream.StockGathering):
    def __init__(self, wire: Wire, zero_config: Any, *args: Any, **kwargs: Any) -> None:
        self._wire, self._zero_config = wire, zero_config
        super().__init__(*args, **kwargs)

    def setup_zero_stage3_hooks(self) -> None:
        # Restores torch's `linear`. DeepSpeed's slower one only keeps weights out of the graph.
        if torch.nn.functional.linear is zero3_linear_wrap:
            torch.nn.functional.linear = torch._C._nn.linear
        limits = Limits.of(self._zero_config)
        found = list(find_blocks(self.module, limits.most_live, lambda param: param.ds_numel))
        self._params = list(self.module.parameters())  # a large model is slow to walk
        largest = max(param.ds_numel for param in self._params)
        bucket = bucket_size(self._zero_config.allgather_bucket_size, largest)
        # Not by `ds_persist`, which `zero.Init` may have set under another threshold.
        persistent = set(self.persistent_parameters)
        members = [[p for p in each.params if p not in persistent] for each in found]
        members.append(self.persistent_parameters)
        blocks = [Block(number, each, self._wire, bucket) for number, each in enumerate(members)]
        self._block_of = {id(param): block for block in blocks for param in block.params}

        def site_of(module: Any, number: int, is_outer: bool, recurse: bool) -> Site:
            used = (p for p in module.parameters(recurse=recurse) if p not in persistent)
            needed = list(dict.fromkeys(self._block_of[id(param)] for param in used))
            inside = [param for param in module.parameters() if param not in persistent]
            reads = type(module).forward is not torch.nn.Embedding.forward
            return Site(number, needed, is_outer, inside, backward_reads=reads)

        # Which parameters' gradients go with each block.
        self.reduced_with: list[list[Any]] = [[] for _ in blocks]
        for each, block in zip(found, blocks, strict=False):
            is_alone = is_reduced_alone(sum(p.ds_numel for p in each.params), bool(block.params))
            self.reduced_with[block.number if is_alone else -1] += each.params

        self._sites: dict[Any, Site] = {}
        order = []
        for each, block in zip(found, blocks, strict=False):
            site = site_of(each.module, block.number, not each.is_whole, each.is_whole)
            self._sites[each.module] = site
            order += [each.number for each in site.blocks]
            # A layer's parts may be called alone, or reach the loss by another way than its output.
            for inner in each.module.modules() if each.is_whole else ():
                site = site_of(inner, len(blocks) + len(self._sites), False, recurse=False)
                if site.blocks:
                    self._sites.setdefault(inner, site)

        sizes = [block.size for block in blocks]
        kept = limits.kept_for_backward(order, sizes)
        for site in self._sites.values():
            site.keeps = all(block.number in kept for block in site.blocks) and bool(site.blocks)
        shared = (number for number, uses in Counter(order).items() if uses > 1)
        tied = {blocks[n] for n in shared if limits.kept_between_uses(sizes[n], sum(sizes))}
        self.pool = BlockPool(blocks, blocks[-1], self._wire, limits)
        self.passes = Passes(self.pool, self._block_of, tied)
        self._register_deepspeed_module(self.module)

    def _register_deepspeed_module(self, module: Any, *_unused: Any) -> None:
        """TRL removes the hooks to generate, and then calls this."""
        passes = self.passes
        for owner, site in self._sites.items():
            enter, leave = (
                never_compiled(partial(each, passes, site)) for each in (_enter, _leave)
            )
            if type(owner) is torch.nn.Linear:
                enter, leave = (partial(_unless_inside, passes, site, f) for f in (enter, leave))
            self.forward_hooks += [
                owner.register_forward_pre_hook(enter, prepend=True),
                owner.register_forward_hook(leave, always_call=True),
            ]
        self.watch_parameters()

    def watch_parameters(self) -> None:
        for each in self.module.modules():
            ensure_zero_ordered_dict(each)
            each._parameters.__class__, each._parameters.touch = _Watched, self.passes.touch

    def destroy(self) -> None:
        for hook in self.forward_hooks:
            hook.remove()
        for each in self.module.modules():
            if getattr(each._parameters, "touch", None) == self.passes.touch:
                each._parameters.touch = None

    def release_backward_leftovers(self) -> None:
        self.passes.end_backward()

    def partition_all_parameters(self) -> None:
        self.passes.abandon()
        self.pool.release_all()
        for param in self._params:
            if getattr(param, "ds_status", None) is AVAILABLE and not is_held_by_script(param):
                param.partition()  # DeepSpeed gathered it

    def gather_persistent(self) -> None:
        """Every rank is here together, so it needs no schedule."""
        persistent, self.pool.is_outdated = self.pool.persistent, False
        if persistent.params:
            persistent.release()
            persistent.fill(quantized=False)
            persistent.show()

    def partition_changed(self, param: Any) -> None:
        """This rank has set its partition, and the others may have set theirs."""
        block = self._block_of[id(param)]
        if param.ds_status is AVAILABLE:
            ours = block.own_part(param)
            ours.copy_(param.ds_tensor.data[: len(ours)])
        self.pool.is_outdated |= block is self.pool.persistent
        self.pool.let_go(block)

    def abandon_pass(self) -> None:
        self.passes.abandon()
        self.pool.release_unheld()


def _enter(passes: Passes, site: Site, module: Any, _inputs: Any) -> None:
    passes.enter(site, module)


def _leave(passes: Passes, site: Site, _module: Any, _inputs: Any, output: Any) -> None:
    passes.leave(site, output)


def _unless_inside(passes: Passes, site: Site, hook: Any, *arguments: Any) -> None:
    """A layer has many `Linear` parts, whose weights autograd fetches by itself if it must."""
    if torch.compiler.is_compiling() or not passes.is_inside_a_layer(site):
        hook(*arguments)
