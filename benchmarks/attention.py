"""Attention held to an XPU's rules: ours, beside torch's math path and the device's own kernels."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.isolated import isolated

_HEADS, _CHANNELS, _REPEATS = 32, 128, 5
_FLASH, _MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
# CUDA's flash kernel refuses what the XPU's does: a mask, and fp32.
WAYS = {
    "the device's own kernels": None,
    "torch's math": [_MATH],
    "ours, with flash": [_FLASH, _MATH],
    "ours, no flash": [_MATH],
}


def hold_to_xpu(has_flash: bool = True) -> None:
    """For the rest of this process, on an NVIDIA GPU."""
    from ds_xpu.attention import routing

    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_flash_sdp(has_flash)
    routing.install("CUDA")


def _measure(device: torch.device, both_passes: Callable[[], Any]) -> tuple[float, float]:
    """The median ms, and the GiB above what was allocated before."""
    module, times = torch.get_device_module(device), []
    for _ in range(_REPEATS):
        module.synchronize()
        module.reset_peak_memory_stats()
        before, start = module.memory_allocated(), time.perf_counter()
        both_passes()
        module.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times)[_REPEATS // 2] * 1e3, (module.max_memory_allocated() - before) / 2**30


def _layer(device: torch.device, tokens: int, documents: int) -> tuple[float, float]:
    shape = 1, tokens, _HEADS, _CHANNELS
    *inputs, grad = torch.randn(4, *shape, device=device, dtype=torch.bfloat16).transpose(2, 3)
    inputs = [each.detach().requires_grad_() for each in inputs]
    options: dict[str, Any] = {"is_causal": True}
    if documents > 1:
        document = torch.arange(tokens, device=device) * documents // tokens
        options = {"attn_mask": (document[:, None] == document).tril()}
    attend = partial(scaled_dot_product_attention, *inputs, **options)
    return _measure(device, lambda: torch.autograd.grad(attend(), inputs, grad))


def _padded_llama(device: torch.device) -> tuple[float, float]:
    model: Any = whole_step.llama(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(whole_step.LLAMA["vocab_size"], (4, whole_step.TOKENS), device=device)
    lengths = torch.tensor([[2048], [2047], [1900], [1700]], device=device)
    mask = torch.arange(whole_step.TOKENS, device=device) < lengths

    def both_passes() -> None:  # with no head, whose logits would hide attention's memory
        hidden = model.model(ids, attention_mask=mask).last_hidden_state
        hidden.float().square().mean().backward()
        model.zero_grad()

    weights = torch.get_device_module(device).memory_allocated() / 2**30
    ms, gib = _measure(device, both_passes)
    return ms, gib + weights


def one_way(kind: str, way: str) -> dict[str, float]:
    from ds_xpu.attention import routing

    device, is_ours = torch.device(kind), way.startswith("ours")
    if kind == "cuda":
        __import__("benchmarks.nvidia")
    if is_ours:
        routing.install(kind.upper())
    jobs = {
        f"{n} tokens in {d}": partial(_layer, device, n, d) for n in (8192, 32768) for d in (8, 1)
    }
    jobs["1.24B, padded"] = partial(_padded_llama, device)
    found: dict[str, float] = {}
    with sdpa_kernel(
        WAYS[way] or [_FLASH, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    ):
        for name, job in jobs.items():
            if way != "torch's math" or not name.startswith("32768"):  # it would take 512 GiB
                ms, gib = job()
                found |= {
                    f"attention, {name}, {way}: ms": ms,
                    f"attention, {name}, {way}: GiB": gib,
                }
    return found


def figures(device: torch.device) -> Figures:
    ways = WAYS if device.type == "cuda" else ()
    return {f"attention, {way}": partial(isolated, one_way, device.type, way) for way in ways}
