"""What `engine.optimizer.state_dict()` returns while the state is interleaved.

One rank may call that alone, so it cannot ask the others for DeepSpeed's order. It marks the state
instead, and loading puts it in order. `save_checkpoint` always writes DeepSpeed's order.
"""

from typing import Any

import torch
from deepspeed.checkpoint.constants import (
    BASE_OPTIMIZER_STATE,
    DS_VERSION,
    PARTITION_COUNT,
    SINGLE_PARTITION_OF_FP32_GROUPS,
)
from torch import Tensor

from ds_xpu.zero.eight_bit.checkpoints import CODES
from ds_xpu.zero.reduction.interleaving import Interleaving
from ds_xpu.zero.wire.wire import Wire

INTERLEAVED = "ds_xpu_interleaved"

Saved = dict[str, Any]


def marked(saved: Saved, masters: list[Tensor], bucket: int) -> Saved:
    """Without its version, stock DeepSpeed refuses the state, which it would otherwise misread."""
    mark = {"bucket": bucket, DS_VERSION: saved.pop(DS_VERSION)}
    # DeepSpeed cuts its padding off the masters, but here that may lie anywhere.
    return saved | {INTERLEAVED: mark, SINGLE_PARTITION_OF_FP32_GROUPS: list(masters)}


def in_stock_order(by_rank: list[Saved], wire: Wire) -> list[Saved]:
    """A copy, in which this rank's entry is in order. Every rank must call it."""
    saved = dict(by_rank[min(wire.rank, len(by_rank) - 1)])
    if (ranks := max(saved[PARTITION_COUNT])) != wire.ranks:
        raise ValueError(
            f"This optimizer state is one rank's of {ranks}, and the job has {wire.ranks}. To "
            "change the number of ranks, convert what save_checkpoint writes with ds_to_universal."
        )
    mark, masters = saved.pop(INTERLEAVED), saved[SINGLE_PARTITION_OF_FP32_GROUPS]
    layouts = [Interleaving(len(master), ranks, mark["bucket"]) for master in masters]

    def ordered(group: int, value: Any) -> Any:
        if getattr(value, "ndim", 0):
            value = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
            layouts[group].exchange(value, wire)
        return value

    base = dict(saved[BASE_OPTIMIZER_STATE])
    for key in sorted({"state", CODES} & base.keys()):
        base[key] = {
            group: {name: ordered(group, state[name]) for name in sorted(state)}
            for group, state in sorted(base[key].items())
        }
    saved[SINGLE_PARTITION_OF_FP32_GROUPS] = [ordered(*each) for each in enumerate(masters)]
    return [saved | {BASE_OPTIMIZER_STATE: base, DS_VERSION: mark[DS_VERSION]}] * ranks
