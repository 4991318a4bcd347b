"""Code that allocates as a job's libraries do on an XPU, and runs on fake tensors."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from ds_xpu import settings
from ds_xpu.attention import routing, tiles
from ds_xpu.commands.findings import UsageError
from ds_xpu.zero.offload import activations

_LARGEST_FLASH_HEAD = 192
_TRL_TILE = 4096, 32768  # tokens and words
# The text models for which Liger-Kernel 0.8 has its loss, and turns it on.
LIGER_FAMILIES = (
    *("deepseek_v2", "deepseek_v3", "exaone4", "falcon_h1", "glm4", "gpt_oss", "llama"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "llama4_text"),
    *("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "mistral", "mixtral", "nemotron"),
    *("olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "smollm3"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)


@contextmanager
def xpu_kernels(has_flash: bool) -> Iterator[None]:
    """torch picks these two by the device, and for a fake one picks the hungriest."""
    attention = partial(_attention, has_flash, functional.scaled_dot_product_attention)
    with patch.multiple(functional, scaled_dot_product_attention=attention, dropout=_dropout):
        yield


def _attention(
    has_flash: bool,
    plain: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """In torch 2.13 only flash attention has a backward on XPUs. Ours takes the rest, if large."""
    fits_kernel = query.element_size() == 2 and query.size(-1) == value.size(-1)
    is_flash = has_flash and fits_kernel and query.size(-1) <= _LARGEST_FLASH_HEAD and not dropout_p
    if is_flash and attn_mask is None and query.dim() == 4:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal)[0]
    scores = query.shape[:-1].numel() * key.size(-2)
    if scores < routing.LEAST_SCORES or not settings.flag("DS_XPU_ATTENTION", default=True):
        return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)
    in_a_tile = min(scores * tiles.MOST_QUERIES // query.size(-2), scores, tiles.MOST_SCORES)
    return _OurAttention.apply(query, key, value, 0 if is_flash else in_a_tile).clone()


class _OurAttention(torch.autograd.Function):
    """It has no mask to examine here. torch's kernel stands for its results and its arithmetic."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, in_a_tile: int) -> torch.Tensor:
        ctx.tile_bytes = in_a_tile * (4 + query.element_size())  # scores and probabilities
        _tile = query.new_empty(ctx.tile_bytes, dtype=torch.uint8)
        like = query[..., :1].expand(*query.shape[:-1], value.size(-1))
        output, sums = torch._scaled_dot_product_flash_attention_for_cpu(like, value, value)
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        grads = kernel(grad, *ctx.saved_tensors, 0.0, False)
        # Tiles have each one's gradient too. The flash kernel's gradients are copied into ours.
        _room = grad.new_empty(2 * ctx.tile_bytes or 2 * grad.nbytes, dtype=torch.uint8)
        return *grads, None


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input


class LigerLoss(torch.autograd.Function):
    """Liger-Kernel's fused head and loss: logits in chunks, and both gradients made at once."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        tokens, (vocabulary, width) = hidden.shape[:-1].numel(), weight.shape
        rows = math.ceil(tokens / math.ceil(vocabulary / width))
        rows = min(1 << (rows - 1).bit_length(), tokens)
        hidden_grad = torch.zeros_like(hidden)
        weight_grad = torch.zeros_like(weight) if weight.requires_grad else None
        logits = hidden.new_empty(rows, vocabulary)
        if weight_grad is not None:  # only on CUDA does it add in place
            weight_grad += (logits.t() @ hidden.reshape(tokens, width)[:rows]).float()
        ctx.save_for_backward(hidden_grad, weight_grad)
        return hidden.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        return ctx.saved_tensors


class TrlLoss(torch.autograd.Function):
    """SFTTrainer's head and loss: logits in tiles, made again in backward, and sums in fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden.clone(), weight)  # it picks the tokens that have labels
        _tile = _logits_tile(hidden, weight)
        return hidden.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        sums = [torch.zeros_like(each, dtype=torch.float32) if on else None for each, on in pairs]
        tile = _logits_tile(*ctx.saved_tensors)
        return tuple(None if each is None else each.to(tile.dtype) for each in sums)


def _logits_tile(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return hidden.new_empty(min(hidden.shape[:-1].numel(), _TRL_TILE[0]), _TRL_TILE[1])


class OffloadedCheckpoints:
    """Stands for `zero/offload/activations.py`, which keeps one copy on its way in each pass."""

    def __init__(self) -> None:
        self.bytes_on_host = 0
        self._on_its_way: torch.Tensor | None = None

    def hooks(self, **_options: Any) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: torch.Tensor) -> Any:
        if tensor.nbytes < activations.LEAST_BYTES:
            return tensor
        self._on_its_way = tensor.detach().clone()
        self.bytes_on_host += activations.room_for(tensor.nbytes)
        return tensor.shape, tensor.dtype

    def _unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        self._on_its_way = torch.empty(saved[0], dtype=saved[1], device="meta")
        return torch.empty_like(self._on_its_way)


def in_two_tiles(tiled: Any, tokens: int, x: torch.Tensor) -> torch.Tensor:
    """A tiled MLP. Further tiles would only repeat the second, so their results are just made."""
    flat = x.reshape(1, -1, x.size(-1))
    ours, others = flat[:, : 2 * tokens], flat[:, 2 * tokens :]
    return torch.cat([tiled(ours), others.clone()], 1).view_as(x)


def add_lora(model: Any, rank: int, trains_embeddings: bool) -> None:
    """PEFT decides what "all-linear" covers, which in a mixture includes every expert."""
    if not find_spec("peft"):
        raise UsageError("--lora-rank needs PEFT: pip install peft")
    import peft

    adapters = peft.LoraConfig(r=rank, target_modules="all-linear")
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the job itself will give them
        peft.inject_adapter_in_model(adapters, model, low_cpu_mem_usage=True)
    model.to(next(model.parameters()).dtype)
    for each in ends_of(model):
        each.requires_grad_(trains_embeddings)


def ends_of(model: Any) -> set[torch.Tensor]:
    """The weights of the embedding and of the head."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {each.weight for each in ends if hasattr(each, "weight")}
