"""Whole `step()` calls of DeepSpeed's optimizer classes on our op modules, beside their peers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import FusedLion
from torch.optim import Optimizer

from benchmarks.case import DEEPSPEED_CUDA, OURS, Case, Timing
from ds_xpu.op_builder import fused_adam, fused_lamb, fused_lion
from ds_xpu.optim import AdamW, AdamW8bit

# Under DeepSpeed's CUDA accelerator it must be asked for. It leaves an optimizer on that op alone.

Maker = Callable[..., Optimizer]

# Two layer norms, then each linear layer's weight and bias.
_GPT2_LINEARS = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
_GPT2_BLOCK = [768] * 4 + [size for m, n in _GPT2_LINEARS for size in (m * n, n)]
GPT2_SIZES = [50257 * 768, 1024 * 768, *_GPT2_BLOCK * 12, 768, 768]
HYPER = {"lr": 0.05, "weight_decay": 0.1}
# Enough for a sample to give Lamb's trust ratio.
_CHECKED_ELEMENTS = 2**21


def _on_our_op(deepspeed_class: Maker, **attributes: object) -> Maker:
    """On an NVIDIA GPU DeepSpeed loads its own op, so ours is put in by hand everywhere."""

    def make(params: list[torch.Tensor], **hyper: float) -> Optimizer:
        optimizer = deepspeed_class(params, **hyper)
        vars(optimizer).update(attributes)
        return optimizer

    return make


our_adam = _on_our_op(FusedAdam, multi_tensor_adam=fused_adam.multi_tensor_adam)
our_lion = _on_our_op(FusedLion, multi_tensor_lion=fused_lion.multi_tensor_lion)
our_lamb = _on_our_op(FusedLamb, fused_lamb_cuda=SimpleNamespace(lamb=fused_lamb.lamb))


def parameters(
    sizes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    params = [torch.empty(size, dtype=dtype, device=device).uniform_(-1, 1) for size in sizes]
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1, 1)
    return params


def _first_step(p: torch.Tensor, g: torch.Tensor, op: str) -> torch.Tensor:
    """From zero moments, these optimizers all follow the gradient's sign."""
    if op == "lamb":
        correction = 0.001**0.5 / 0.1
        update = 0.1 * g / (0.001**0.5 * g.abs() + 1e-8) + HYPER["weight_decay"] * p
        ratio = (p.square().sum() / update.square().sum()).sqrt()
        return p - HYPER["lr"] * correction * ratio * update
    direction = g.sign() if op == "lion" else g / (g.abs() + 1e-8)
    return p - HYPER["lr"] * (direction + HYPER["weight_decay"] * p)


def _case(
    name: str,
    makers: dict[str, Maker],
    sizes: Sequence[int],
    dtype: torch.dtype,
    bytes_per_element: int,
    device: torch.device,
    timing: Timing = "device",
) -> Case:
    params = parameters(sizes, dtype, device)
    optimizers = {contender: make(params, **HYPER) for contender, make in makers.items()}

    def sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        stride = sum(sizes) // _CHECKED_ELEMENTS | 1
        return torch.cat([tensor[::stride].float() for tensor in tensors])

    def check() -> None:
        grads = [param.grad for param in params if param.grad is not None]
        wanted = _first_step(sample(params), sample(grads), name.split()[0])
        optimizers[OURS].step()
        tolerance = max(2 * torch.finfo(dtype).eps, 2e-4)
        torch.testing.assert_close(sample(params), wanted, rtol=0, atol=tolerance)

    steps = {contender: optimizer.step for contender, optimizer in optimizers.items()}
    return Case(name, bytes_per_element * sum(sizes), dict(steps), check, timing)


def _eight_bit_peers() -> dict[str, Maker]:
    installed = filter(find_spec, ("bitsandbytes", "torchao"))
    return {package: import_module(f"{package}.optim").AdamW8bit for package in installed}


def cases(device: torch.device, elements: int) -> Iterator[tuple[str, Callable[[str], Case]]]:
    def peer(deepspeed_class: Maker) -> dict[str, Maker]:
        return {DEEPSPEED_CUDA: deepspeed_class} if device.type == "cuda" else {}

    adam_peers = {**peer(FusedAdam), "torch fused": partial(torch.optim.AdamW, fused=True)}
    adam = {OURS: our_adam, **adam_peers}
    cpu_adam = {"DeepSpeedCPUAdam": DeepSpeedCPUAdam} if device.type == "cpu" else {}
    fp32 = partial(_case, sizes=[elements], dtype=torch.float32, device=device)
    bf16 = partial(fp32, dtype=torch.bfloat16)
    gpt2 = partial(fp32, makers=adam, sizes=GPT2_SIZES, bytes_per_element=28, timing="back to back")
    adamw = {OURS: AdamW, **adam_peers}
    adamw8bit = {OURS: AdamW8bit, **(_eight_bit_peers() if device.type != "cpu" else {})}

    yield "adam fp32", partial(fp32, makers={**adam, **cpu_adam}, bytes_per_element=28)
    yield "adam bf16", partial(bf16, makers=adam, bytes_per_element=14)
    yield "adam bf16 stochastic", partial(bf16, makers=adamw, bytes_per_element=14)
    yield "adam GPT-2", gpt2
    if device.type != "cpu":
        yield "adam GPT-2 from idle", partial(gpt2, timing="from idle")
        yield "adam GPT-2 from idle, AdamW", partial(gpt2, makers=adamw, timing="from idle")
    yield "adam8bit fp32", partial(fp32, makers=adamw8bit, bytes_per_element=16)
    yield "adam8bit bf16", partial(bf16, makers=adamw8bit, bytes_per_element=10)
    lion, lamb = {OURS: our_lion, **peer(FusedLion)}, {OURS: our_lamb, **peer(FusedLamb)}
    yield "lion fp32", partial(fp32, makers=lion, bytes_per_element=20)
    # The trust ratio needs the whole update first, so Lamb reads its state twice.
    yield "lamb fp32", partial(fp32, makers=lamb, bytes_per_element=40)
