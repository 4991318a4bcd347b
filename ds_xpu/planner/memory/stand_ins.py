"""Code that allocates as a job's libraries do on an XPU, and runs on fake tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from ds_xpu.commands.findings import UsageError

_LARGEST_FLASH_HEAD = 192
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
    """In torch 2.13 only flash attention has a backward on XPUs. The rest keep every score."""
    is_simple = attn_mask is None and not dropout_p and query.dim() == 4
    fits_kernel = (
        query.element_size() == 2 and query.size(-1) == value.size(-1) <= _LARGEST_FLASH_HEAD
    )
    if has_flash and is_simple and fits_kernel:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal)[0]
    return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)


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


def add_lora(model: Any, rank: int) -> None:
    """PEFT decides what "all-linear" covers, which in a mixture includes every expert."""
    if not find_spec("peft"):
        raise UsageError("--lora-rank needs PEFT: pip install peft")
    import peft

    adapters = peft.LoraConfig(r=rank, target_modules="all-linear")
    with torch.device("meta"):
        peft.inject_adapter_in_model(adapters, model, low_cpu_mem_usage=True)
    model.to(next(model.parameters()).dtype)
