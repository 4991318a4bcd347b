"""Runs each MLP on some tokens at a time, since its inner width is most of a layer's memory.

DeepSpeed's own TiledMLP repeats neither dropout nor autocast, which torch's checkpoint does.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def mlps_of(model: nn.Module) -> list[nn.Module]:
    """By Transformers' names. A mixture of experts is left whole: its router counts every token."""
    named = (each for name, each in model.named_modules() if name.endswith(".mlp"))
    return [each for each in named if type(each).__name__.endswith("MLP") and _is_dense(each)]


def tile(model: nn.Module, tokens: int) -> None:
    if not (found := mlps_of(model)):
        raise ValueError("mlp_tile_tokens is set, but no layer of this model has a plain `mlp`.")
    for each in found:
        each.forward = partial(_in_tiles, each, tokens)


def _is_dense(mlp: nn.Module) -> bool:
    return not any(name in ("router", "experts") for name, _ in mlp.named_children())


def _in_tiles(mlp: nn.Module, tokens: int, *args: Any, **kwargs: Any) -> Any:
    whole = partial(type(mlp).forward, mlp)
    x: Tensor | None = args[0] if len(args) == 1 and not kwargs else None
    if x is None or x.shape[:-1].numel() <= tokens:
        return whole(*args, **kwargs)
    parts = x.reshape(1, -1, x.size(-1)).split(tokens, 1)
    outputs = [checkpoint(whole, part, use_reentrant=False) for part in parts]
    return torch.cat(outputs, 1).view(*x.shape[:-1], -1)
