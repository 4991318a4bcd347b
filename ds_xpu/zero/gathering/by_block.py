"""Our gathering. It takes the place of DeepSpeed's hooks, and leaves its partitions as they are."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from ds_xpu.ops.core.library import never_compiled
from ds_xpu.zero import upstream
from ds_xpu.zero.gathering.block import Block
from ds_xpu.zero.gathering.finding import find_blocks
from ds_xpu.zero.gathering.limits import Limits, is_reduced_alone
from ds_xpu.zero.gathering.passes import Passes, Site
from ds_xpu.zero.gathering.store import Store
from ds_xpu.zero.wire.buckets import bucket_size
from ds_xpu.zero.wire.wire import Wire


class _Watched(ZeROOrderedDict):
    """A module's parameters. Code such as a fused loss uses a weight without calling its module."""

    touch: Callable[[Any], None]

    def __getitem__(self, key: str) -> Any:
        param: Any = dict.__getitem__(self, key)
        if not torch.compiler.is_compiling():
            self.touch(param)
        return param


class ByBlock(upstream.StockGathering):
    def __init__(self, wire: Wire, zero_config: Any, *args: Any, **kwargs: Any) -> None:
        self._wire, self._zero_config = wire, zero_config
        super().__init__(*args, **kwargs)

    def setup_zero_stage3_hooks(self) -> None:
        # DeepSpeed's slow `linear` lets a weight go by saving the parameter. Blocks need no help.
        if torch.nn.functional.linear is zero3_linear_wrap:
            torch.nn.functional.linear = torch._C._nn.linear
        limits = Limits.of(self._zero_config)
        found = list(find_blocks(self.module, limits.most_live, lambda param: param.ds_numel))
        largest = max(param.ds_numel for param in self.module.parameters())
        bucket = bucket_size(self._zero_config.allgather_bucket_size, largest)
        # Not by `ds_persist`, which `zero.Init` may have set under another threshold.
        persistent = set(self.persistent_parameters)
        members = [[p for p in each.params if p not in persistent] for each in found]
        members.append(self.persistent_parameters)
        blocks = [Block(number, each, self._wire, bucket) for number, each in enumerate(members)]
        block_of = {param: block for block in blocks[:-1] for param in block.params}

        # Which parameters' gradients go with each block.
        self.reduced_with: list[list[Any]] = [[] for _ in blocks]
        for each, block in zip(found, blocks, strict=False):
            is_alone = is_reduced_alone(sum(p.ds_numel for p in each.params), bool(block.params))
            self.reduced_with[block.number if is_alone else -1] += each.params

        self._sites: dict[Any, Site] = {}
        order = []
        for each, block in zip(found, blocks, strict=False):
            used = each.module.parameters(recurse=each.is_whole)
            needed = list(dict.fromkeys(block_of[p] for p in used if p in block_of))
            if not needed and self.reduced_with[block.number]:
                needed = [block]
            order += [each.number for each in needed]
            self._sites[each.module] = Site(block.number, needed, is_outer=not each.is_whole)
            # A layer's parts may be called alone, or reach the loss by another way than its output.
            for inner in each.module.modules() if each.is_whole else ():
                own = [block_of[p] for p in inner.parameters(recurse=False) if p in block_of]
                if own and inner not in self._sites:
                    number = len(blocks) + len(self._sites)
                    self._sites[inner] = Site(number, list(dict.fromkeys(own)), is_outer=False)

        sizes = [block.size for block in blocks]
        kept = limits.kept_for_backward(order, sizes)
        for site in self._sites.values():
            site.keeps = all(block.number in kept for block in site.blocks) and bool(site.blocks)
        shared = (number for number, uses in Counter(order).items() if uses > 1)
        tied = {blocks[n] for n in shared if limits.kept_between_uses(sizes[n], sum(sizes))}
        self.store = Store(blocks, blocks[-1], self._wire, limits)
        self.passes = Passes(self.store, block_of, tied)
        self._register_deepspeed_module(self.module)

    def _register_deepspeed_module(self, module: Any, *_unused: Any) -> None:
        """TRL removes the hooks to generate, and then calls this."""
        passes = self.passes
        leave = never_compiled(lambda _module, _inputs, output: passes.leave(output))
        for owner, site in self._sites.items():
            enter = never_compiled(partial(_enter, passes, site))
            self.forward_hooks += [
                owner.register_forward_pre_hook(enter, prepend=True),
                owner.register_forward_hook(leave, always_call=True),
            ]
        for each in module.modules():
            each._parameters.__class__ = _Watched
            each._parameters.touch = lambda param: passes.touch(param)

    def destroy(self) -> None:
        for hook in self.forward_hooks:
            hook.remove()

    def release_backward_leftovers(self) -> None:
        self.passes.end_backward()

    def partition_all_parameters(self) -> None:
        self.passes.end_backward()
        self.store.release_all()
        for param in self.module.parameters():
            if param.ds_status is ZeroParamStatus.AVAILABLE:  # DeepSpeed gathered it
                param.partition()

    def gather_persistent(self) -> None:
        """Every rank is here together, so it needs no schedule."""
        if self.store.persistent.params:
            self.store.persistent.fill(quantized=False)
            self.store.persistent.show()

    def abandon_pass(self) -> None:
        """After a pass that failed halfway. The other ranks may have gone on to its end."""
        self.passes.end_backward()
        self.passes.reset()


def _enter(passes: Passes, site: Site, module: Any, _inputs: Any) -> None:
    passes.enter(site, module)
