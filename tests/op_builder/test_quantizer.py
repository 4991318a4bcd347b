"""The op module as ZeRO++ drives it, with the all-to-alls played out in one process."""

import pytest
import torch

from ds_xpu.op_builder import quantizer as op
from tests.rigs.ops import DEVICE, launching, randn

NODES, DEVICES = 2, 2


def exchange(sent):
    """What each of these ranks receives from an all-to-all among them, as (codes, params)."""
    return [
        [torch.cat([parts[kind].chunk(len(sent))[rank] for parts in sent]) for kind in (0, 1)]
        for rank in range(len(sent))
    ]


def average(gradients):
    groups = max(*gradients[0].shape, NODES * DEVICES)
    swizzled = [op.swizzle_quant(g, groups, 4, op.Symmetric, 1, NODES, DEVICES) for g in gradients]
    node_sums = [
        op.quantized_reduction(*received, groups, groups // DEVICES, 4, op.Symmetric, DEVICES)
        for node in range(NODES)
        for received in exchange(swizzled[node * DEVICES :][:DEVICES])
    ]
    shards = {}
    for device in range(DEVICES):
        for node, (codes, params) in enumerate(exchange(node_sums[device::DEVICES])):
            values = op.dequantize(codes, params, params.numel(), 4, op.Symmetric)
            shards[node * DEVICES + device] = sum(values.chunk(NODES)) / len(gradients)
    return torch.cat([shards[rank] for rank in sorted(shards)]).cpu()


def relative_error(shape, dtype, magnitude=1.0):
    common = randn(*shape)
    gradients = [(common + randn(*shape, seed=n) / 4) * magnitude for n in range(1, 5)]
    exact = torch.stack(gradients).double().mean(dim=0).flatten()
    with launching("quantized_reduction_int4"):
        result = average([gradient.to(DEVICE, dtype) for gradient in gradients])
    return (result - exact).norm() / exact.norm()


@pytest.mark.parametrize("shape", [(64, 32), (66, 12), (50257, 8), (3, 40), (8, 1), (101, 8)])
def test_gradients_average_rightly_whatever_the_group_count(shape):
    assert relative_error(shape, torch.float16) < 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("magnitude", [1e-30, 1e-9, 1e-7, 1.0, 1e6])
def test_gradients_outside_fp16s_range_lose_nothing_more(dtype, magnitude):
    assert relative_error((66, 64), dtype, magnitude) < 0.2


@pytest.mark.parametrize("magnitude", [1e-6, 1e-7, 1e-8, 1e5])
def test_a_return_through_fp16_would_lose_more(magnitude, monkeypatch):
    ours = relative_error((66, 64), torch.bfloat16, magnitude)
    monkeypatch.setattr(op, "_WIDE_RANGE_DIMENSIONS", None)
    through_fp16 = relative_error((66, 64), torch.bfloat16, magnitude)
    print(f"gradients near {magnitude:g}: error {ours:.0%}, and {through_fp16:.0%} through fp16")
    assert not through_fp16 <= ours


@pytest.mark.parametrize(("kind", "shape"), [(op.Symmetric, (4,)), (op.Asymmetric, (4, 2))])
def test_weights_come_back_as_fp16_from_scales_that_gloo_can_gather(kind, shape):
    x = randn(4, 64, dtype=torch.bfloat16).to(DEVICE)
    codes, params = op.quantize(x, 4, 8, kind)
    assert params.shape == shape
    for dequantize, dtype in [(op.dequantize, torch.float16), (op.dequantize_fp32, torch.float32)]:
        values = dequantize(codes, params, 4, 8, kind)
        assert values.dtype == dtype
        assert (values - x).abs().max() < 0.04


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: op.quantize(x, 4, 8, 7), "7 is not a valid QuantizationType"),
        (lambda x: op.swizzle_quant(x, 5, 4, op.Symmetric, 1, 2, 2), "groups=5"),
        (lambda x: op.swizzle_quant(x, 4, 4, op.Symmetric, 1, 4, 2), "whole bytes.* = 8 parts"),
        (lambda x: op.swizzle_quant(x, 4, 4, op.Symmetric, 0, 2, 2), "pipeline_size must be"),
        (lambda x: op.dequantize_int8_to_half_experimental(x.byte(), x, x, 3, 8), "num_groups=3"),
    ],
)
def test_an_impossible_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(24, dtype=torch.float16, device=DEVICE))
