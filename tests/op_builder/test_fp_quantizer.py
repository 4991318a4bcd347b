"""The op module, driven by DeepSpeed's own FP_Quantize."""

from types import SimpleNamespace

import pytest
import torch
from deepspeed.ops.fp_quantizer import FP_Quantize, quantize

from ds_xpu.op_builder.catalog import builder_class
from tests.rigs import minifloats
from tests.rigs.ops import DEVICE, launching, randn

BUILDER = builder_class("FPQuantizerBuilder")


@pytest.fixture
def quantizer(monkeypatch):
    monkeypatch.setattr(quantize, "fp_quant_module", BUILDER().load())
    return lambda group_size: FP_Quantize(SimpleNamespace(group_size=group_size))


def weights(*shape):
    return randn(*shape, dtype=torch.bfloat16).to(DEVICE)


@pytest.mark.parametrize("format", minifloats.LARGEST)
@pytest.mark.parametrize("group_size", [3, 5, 3000])
def test_every_format_at_sizes_that_cuda_cannot_take(quantizer, format, group_size):
    x, fp = weights(4, 5, 3000), quantizer(group_size)
    bits = {"q_bits": minifloats.width(format), "q_mantisa_bits": int(format[3])}
    with launching("fp_quantize"):
        rows = fp.quantize(x, **bits)
    back = fp.dequantize(rows, **bits)
    exact = minifloats.decode(rows, format, group_size).view_as(x)
    torch.testing.assert_close(back.cpu(), exact.bfloat16())
    assert (back - x).norm() < x.norm() * 2.0 ** -(int(format[3]) + 1)
    indexes = torch.tensor([3, 1], dtype=torch.int32, device=DEVICE)
    assert torch.equal(fp.selective_dequantize(rows, indexes, **bits), back[[3, 1]])


def test_codes_and_scales_apart(quantizer):
    x, fp = weights(4, 64), quantizer(64)
    whole = fp.dequantize(fp.quantize(x))
    assert fp.input_q.shape == (4, 68) and not (fp.input_q == 1).all()
    codes, scale_bytes = fp.quantize(x, return_meta_tensor=True)
    assert torch.equal(fp.dequantize(codes, scale=scale_bytes), whole)
    torch.testing.assert_close(fp.get_scales(), x.float().abs().amax(1, keepdim=True) / 480)
    assert fp.get_scales().data_ptr() == scale_bytes.data_ptr()


def test_stochastic_calls_differ_and_follow_torchs_seed(quantizer):
    x, fp = weights(4, 64), quantizer(64)
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        draws += [fp.quantize(x, stochastic_mode=True) for _ in range(2)]
    assert torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0], draws[1])


def test_mistakes_are_named(quantizer):
    fp = quantizer(64)
    rows = fp.quantize(weights(4, 1, 64))
    with pytest.raises(IndexError, match="index 4 is out of range for 4 slices"):
        fp.selective_dequantize(rows, torch.tensor([4], dtype=torch.int32, device=DEVICE))
    with pytest.raises(ValueError, match="were they quantized as e3m2"):
        fp.dequantize(rows, q_bits=6)
    with pytest.raises(ValueError, match="not 'e3m4'"):
        fp.quantize(weights(64), q_mantisa_bits=4)
    rows = fp.quantize(weights(4, 1, 32))
    with pytest.raises(ValueError, match="whole groups of 64"):
        fp.selective_dequantize(rows, torch.zeros(1, dtype=torch.int32, device=DEVICE))


def test_the_builders_static_functions():
    assert BUILDER.get_default_quant_dtype() == torch.uint8
    assert [BUILDER.get_quant_range(bits) for bits in (4, 6, 8, 12)] == [6, 28, 480, 510]
