"""Trains twice with FusedAdam: as patched, and on DeepSpeed's own loop."""

import inspect
from functools import partial
from unittest.mock import patch

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import FusedAdam, fused_adam

from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.worker import run_scenarios

DEVICE = get_accelerator().device_name()
STEPS = 5
FP32 = [torch.float32] * 4


def train(step, dtypes, idle=lambda step: (), **options):
    """Two groups of two. Also returns the steps that DeepSpeed's own loop took."""
    torch.manual_seed(0)
    params = [torch.randn(50).to(DEVICE, dtype).requires_grad_() for dtype in dtypes]
    groups = [{"params": params[:2], "lr": 0.1}, {"params": []}, {"params": params[2:]}]
    optimizer = FusedAdam(groups, weight_decay=0.1, **options)
    looped, hooked, launches_before = [], [], launch_counts()
    optimizer.register_step_post_hook(lambda *_: hooked.append(1))
    for number in range(STEPS):
        for index, param in enumerate(params):
            param.grad = None if index in idle(number) else torch.randn(50).to(param)
        applier = fused_adam.multi_tensor_applier
        with patch.object(fused_adam, "multi_tensor_applier", wraps=applier) as watched:
            step(optimizer)
        looped += [number] * watched.called
    launches = sum((launch_counts() - launches_before).values())
    return (params, optimizer.state_dict()), looped, len(hooked), launches


def compare(*args, **options):
    ours, looped, hooked, launches = train(lambda each: each.step(), *args, **options)
    stock, *_, stock_launches = train(inspect.unwrap(FusedAdam.step), *args, **options)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert hooked == STEPS
    assert launches == stock_launches > 0
    return looped


def backward_after_step():
    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    optimizer, loss = FusedAdam([weight]), weight.square().sum()
    for _ in range(3):
        loss.backward(retain_graph=True)
        optimizer.step()
    return optimizer.step(lambda: "the closure's loss")


run_scenarios(
    {
        "fp32": partial(compare, FP32),
        "a dtype for each group": partial(compare, [torch.float16] * 2 + [torch.bfloat16] * 2),
        "L2 decay": partial(compare, FP32, adam_w_mode=False, bias_correction=False),
        "frozen": partial(compare, FP32, lambda step: [1]),
        "sometimes unused": partial(compare, FP32, lambda step: [3] * (step % 2)),
        "unfrozen": partial(compare, FP32, lambda step: [1] * (step < 3)),
        "an idle group": partial(compare, FP32, lambda step: [0, 1] * (step == 2)),
        "mixed dtypes": partial(compare, [torch.float32, torch.bfloat16] * 2),
        "backward after step": backward_after_step,
    }
)
