"""Takes the calls of `scaled_dot_product_attention` for which torch would keep many scores."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

from ds_xpu import settings
from ds_xpu.attention.function import attend
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.ops.core.library import never_compiled

# With fewer, torch's math path takes under 100 MiB, and launches less.
LEAST_SCORES = 1 << 23
_OP = "scaled_dot_product_attention"
# Any other kind of tensor, such as a DTensor, has rules for torch's ops and none for ours.
_KINDS = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_library = torch.library.Library("aten", "IMPL")  # its registrations last as long as it does


def install(key: str = "XPU") -> None:
    """`key` is the dispatcher's name for a type of device."""
    stock = {
        each: torch.library.get_kernel(f"aten::{_OP}", each) for each in (f"Autograd{key}", key)
    }
    for each, kernel in stock.items():
        ours = never_compiled(partial(_attention, kernel.call_boxed))
        _library.impl(_OP, ours, each, with_keyset=True, allow_override=True)


def _attention(stock: Callable[..., Tensor], keys: Any, *arguments: Any, **options: Any) -> Tensor:
    defaults: list[Any] = [None, 0.0, False]
    query, key, value, mask, dropout, is_causal = [*arguments, *defaults[len(arguments) - 3 :]]
    with ExitStack() as undo:
        if not torch.backends.cuda.math_sdp_enabled() and settings.flag("DS_XPU_MAP_CUDA"):
            # The script forces a kernel that CUDA has for these inputs, and an XPU may not.
            torch.backends.cuda.enable_math_sdp(True)
            undo.callback(torch.backends.cuda.enable_math_sdp, False)
        is_grouped = options.get("enable_gqa", False)
        shape = _shape_of_scores(query, key, value, mask, is_grouped)
        if (
            shape is None
            or shape.numel() < max(LEAST_SCORES, 1)
            or not _is_served(query, key, value, mask, dropout, is_causal)
            or not _would_take_math(arguments, options)
        ):
            return stock(keys, *arguments, **options)
    return _in_four_dimensions(shape, query, key, value, mask, dropout, is_causal, options)


def _would_take_math(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if type(arguments[0]) in (FakeTensor, FunctionalTensor):
        # A fake tensor would answer for the meta device. The choice reads no values.
        with _disable_current_modes():
            arguments = tuple(map(_stand_in, arguments))
            return _would_take_math(arguments, options)
    return torch._fused_sdp_choice(*arguments, **options) == SDPBackend.MATH.value


def _stand_in(value: Any) -> Any:
    """A real tensor of the traced one's shape, with the memory of one row."""
    if not isinstance(value, Tensor):
        return value
    shape = [size if isinstance(size, int) else size.node.hint for size in value.shape]
    row = torch.empty(shape[-1], dtype=value.dtype, device=value.device)
    return row.expand(shape).requires_grad_(value.requires_grad)


def _shape_of_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_grouped: bool
) -> torch.Size | None:
    """None where the shapes do not agree, for torch to say so in its own words."""
    if min(each.dim() for each in (query, key, value)) < 2 + is_grouped:
        return None
    agrees = query.size(-1) == key.size(-1) and key.size(-2) == value.size(-2)
    if not (agrees and query.numel() and key.numel() and value.numel()):
        return None
    leading = [each.shape[:-2] for each in (query, key, value)]
    if is_grouped:
        if any(query.size(-3) % each[-1] for each in leading):
            return None
        leading = [torch.Size([*each[:-1], query.size(-3)]) for each in leading]
    shape = [*leading[0], query.size(-2), key.size(-2)]
    try:
        if leading[0] != leading[1]:
            shape[:-2] = torch.broadcast_shapes(*leading[:2])
    except RuntimeError:
        return None
    fits = _expands(leading[2], shape[:-2]) and (mask is None or _expands(mask.shape, shape))
    return torch.Size(shape) if fits else None


def _expands(shape: torch.Size, to: list[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == wanted or size == 1 for size, wanted in pairs)


def _is_served(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool
) -> bool:
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    mask_types = torch.bool, torch.float32, query.dtype
    return (
        all(type(each) in _KINDS and each.device == query.device for each in tensors)
        and query.dtype == key.dtype == value.dtype in FLOAT_NAMES
        and (mask is None or (mask.dtype in mask_types and mask.dim() > 1 and not is_causal))
        and 0 <= dropout < 1
        # These need rules for each op, or make a graph that must run without ds_xpu.
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not (torch.jit.is_tracing() or torch.compiler.is_exporting())
    )


def _in_four_dimensions(shape: torch.Size, *arguments: Any) -> Tensor:
    query, key, value, mask, dropout, is_causal, options = arguments
    *outer, heads = (1, 1, *shape[:-2])[min(len(shape) - 2, 2) :]

    def arranged(tensor: Tensor, heads: int | None = None) -> Tensor:
        """With the dimensions before the heads as one, and this many heads."""
        tensor = tensor[(None,) * (len(outer) + 3 - tensor.dim())]
        if heads and 1 < tensor.size(-3) < heads:
            tensor = tensor.repeat_interleave(heads // tensor.size(-3), -3)
        if heads or tensor.shape[:-3].numel() > 1:
            tensor = tensor.expand(*outer, heads or -1, -1, -1)
        return tensor.flatten(0, -4)

    own = [each.size(-3) if each.dim() > 2 else 1 for each in (key, value)]
    key_heads = own[0] if own[0] == own[1] else heads
    tensors = arranged(query, heads), arranged(key, key_heads), arranged(value, key_heads)
    mask = None if mask is None else arranged(mask)
    output = attend(*tensors, mask, dropout, is_causal, options.get("scale"))
    # As the math path's result, which a script may view, or change in place.
    return output.clone(memory_format=torch.contiguous_format).view(*shape[:-1], -1)
