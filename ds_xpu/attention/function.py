"""Our attention as autograd and `torch.compile` see it: one op for each pass."""

from typing import Any

import torch
from torch import Tensor

from ds_xpu.attention import flash, masks, tiles
from ds_xpu.attention.call import Call, by_token
from ds_xpu.ops.attention.softmax import Dropout
from ds_xpu.ops.core.library import define, is_traced

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float dropout, "
    "bool is_causal, float scale, bool allows_flash, bool mask_has_gradient"
)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """As torch's, on four dimensions that agree. The result has a token's heads side by side."""
    has_gradient = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    if mask is not None and not (has_gradient or is_traced(mask) or mask.dtype == torch.int32):
        # torch's math does not save the mask, so a script may change it before the backward pass.
        spans = masks.spans_of(mask, False, query, key.size(2))
        mask = spans.on_device[:, None] if spans.is_whole_mask else masks.remembered(mask, _copy)
    seed = None
    if dropout:  # from torch's generator, which a checkpoint winds back
        seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=query.device)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    is_enabled = torch.backends.cuda.flash_sdp_enabled()  # the one switch for all devices
    allows_flash = is_enabled and not torch.are_deterministic_algorithms_enabled()
    settings = dropout, is_causal, scale, allows_flash, has_gradient
    return _Attention.apply(query, key, value, mask, seed, settings)


def _copy(mask: Tensor) -> Tensor:
    return masks.without_repeats(mask).clone()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.settings = arguments
        output, log_sums = _FORWARD(*tensors, *ctx.settings)
        ctx.save_for_backward(output, log_sums, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        output, log_sums, *tensors = ctx.saved_tensors
        # Batched gradients, as of a Jacobian, and second derivatives are for torch's own ops.
        if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad):
            grads = _by_autograd(grad, *tensors, *ctx.settings)
        else:
            grads = _BACKWARD(grad, output, log_sums, *tensors, *ctx.settings)
        return *grads, *[None] * (6 - len(grads))


def _prepare(query: Tensor, key: Tensor, value: Tensor, mask: Any, *more: Any) -> tuple[Call, Any]:
    seed, dropout, is_causal, scale, allows_flash, mask_has_gradient = more
    spans = masks.spans_of(mask, is_causal, query, key.size(2))
    bias = mask if mask_has_gradient or not spans.is_whole_mask else None
    call = Call(query, key, value, spans, bias, scale, dropout, seed)
    return call, flash.pieces_of(call) if allows_flash else None


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.autocast(arguments[0].device.type, enabled=False):
        call, pieces = _prepare(*arguments)
        if pieces is not None:
            return flash.forward(call, pieces)
        return tiles.forward(call), call.query.new_zeros(call.query.shape[:3], dtype=torch.float32)


def _backward(grad: Tensor, output: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    with torch.autocast(grad.device.type, enabled=False):
        call, pieces = _prepare(*arguments)
        if pieces is not None:
            return flash.backward(call, pieces, grad, output, log_sums)
        grads = tiles.backward(call, grad, for_bias=arguments[-1])
        return grads[:3] + [each.to(arguments[3].dtype) for each in grads[3:]]


def _fake_forward(query: Tensor, _key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return by_token(query, value.size(-1)), query.new_empty(query.shape[:3], dtype=torch.float32)


def _fake_backward(_grad: Tensor, _output: Tensor, _sums: Tensor, *arguments: Any) -> list[Tensor]:
    mask, grads = arguments[3], [by_token(each, each.size(-1)) for each in arguments[:3]]
    return [*grads, mask.new_empty(mask.shape)] if arguments[-1] else grads


def _by_autograd(grad: Tensor, *arguments: Any) -> list[Any]:
    """The gradients through every score at once, in a form that can be differentiated again."""
    *tensors, seed, dropout, is_causal, scale, _, _ = arguments
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, since one tensor may be the query and the key.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in tensors]
        query, key, value, mask = inputs
        key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
        logits = query.float() @ key.float().mT * scale
        if mask is None or mask.dtype == torch.int32:
            spans = masks.spans_of(mask, is_causal, query, key.size(2)).on_device
            mask = masks.as_boolean(spans[:, None], key.size(2))
        logits = logits + mask if mask.is_floating_point() else logits.where(mask, -torch.inf)
        is_masked = logits.isneginf().all(-1, keepdim=True)
        weights = logits.masked_fill(is_masked, 0).softmax(-1).masked_fill(is_masked, 0)
        if seed is not None:
            kept = Dropout(dropout, seed, 0, query.size(2)).kept(weights.shape, 0)
            weights = weights * kept / (1 - dropout)
        output = (weights @ value.float()).to(query.dtype)
    wanted = [each for each in inputs if each is not None and each.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=is_differentiated))
    return [next(found) if each is not None and each.requires_grad else None for each in inputs]


_FORWARD = define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _fake_forward)
_BACKWARD = define(
    f"attention_backward(Tensor grad, Tensor output, Tensor log_sums, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
