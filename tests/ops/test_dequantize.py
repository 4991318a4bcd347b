import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu import ops
from tests.rigs import golden
from tests.rigs.ops import (
    DEVICE,
    FLOATS,
    Guarded,
    assert_rounded,
    decode,
    launching,
    randn,
    random_codes,
    seeded,
    unpack,
)

GROUP_BYTES = st.sampled_from([1, 3, 4, 8, 64, 500, 1001, 4096, 8200, 20001])


@pytest.mark.parametrize("case", golden.cases("quantize"))
def test_matches_cuda(running, case):
    form = {"groups": len(case.q), "bits": case.settings["bits"], "symmetric": case.symmetric}
    with running("dequantize"):
        values = ops.dequantize(case.q.to(DEVICE), case.params.flatten().to(DEVICE), **form).cpu()
    torch.testing.assert_close(values, case.dq, rtol=2**-10, atol=0)
    assert (values != case.dq).float().mean() < 0.002


@pytest.mark.parametrize("bits", [8, 4])
@seeded
@given(
    dtype=st.sampled_from(FLOATS),
    size=GROUP_BYTES,
    groups=st.sampled_from([1, 3, 9]),
    symmetric=st.booleans(),
    offset=st.sampled_from([0, 0, 1]),
)
def test_matches_float64(running, bits, dtype, size, groups, symmetric, offset):
    codes, params = random_codes(groups, size), randn(groups, 1 if symmetric else 2)
    form = {"groups": groups, "bits": bits, "symmetric": symmetric, "dtype": dtype}
    with running(f"dequantize_int{bits}"):
        values = ops.dequantize(Guarded()(codes, offset), params.to(DEVICE), **form)
    assert values.dtype == dtype
    assert_rounded(values, decode(codes, params, groups, bits))


@pytest.mark.parametrize(
    ("bits", "dtype", "size"),
    [(8, torch.float16, 2064), (4, torch.float32, 1032), (8, torch.bfloat16, 2056)],
)
def test_an_output_too_long_for_a_cpus_caches(bits, dtype, size):
    groups = 4096
    codes, params = random_codes(groups, size), randn(groups, 1)
    with launching(f"dequantize_int{bits}"):
        values = ops.dequantize(
            codes.to(DEVICE), params.to(DEVICE), groups=groups, bits=bits, dtype=dtype
        )
    assert_rounded(values, decode(codes, params, groups, bits))


@seeded
@given(bits=st.sampled_from([8, 4]), size=GROUP_BYTES, groups=st.sampled_from([1, 7]))
def test_unsigned_codes_are_divided_by_their_scale(running, bits, size, groups):
    codes = random_codes(groups, size)
    scales, minimums = (randn(2, groups, 1).abs() + 0.5).half()
    with running(f"dequantize_uint{bits}"):
        tensors = (tensor.to(DEVICE) for tensor in (codes.view(torch.uint8), scales, -minimums))
        values = ops.dequantize_unsigned(*tensors, bits=bits)
    unsigned = unpack(codes, bits).view(groups, -1) % 2**bits
    assert values.dtype == torch.float16
    assert_rounded(values, unsigned / scales.double() - minimums)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"symmetric": False}, "params has 4 values, but 4 asymmetric groups need 8"),
        ({"groups": 2}, "params has 4 values, but 2 symmetric groups need 2"),
        ({"dtype": torch.int32}, "dtype must be"),
        ({"codes": torch.ones(16)}, "codes is torch.float32, but must be torch.int8"),
        ({"params": torch.ones(4, device="meta")}, "params is on meta"),
    ],
)
def test_an_impossible_argument_is_named(changes, message):
    fine = {"codes": random_codes(16).to(DEVICE), "params": torch.ones(4).to(DEVICE), "groups": 4}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.dequantize(**{**fine, **changes})
