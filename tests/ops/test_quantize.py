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
    assert_encodes,
    assert_matches_codes,
    randn,
    seeded,
)

GROUP_SIZES = [1, 2, 7, 8, 24, 30, 128, 136, 1000, 1001, 2048, 8192, 8200, 16390, 40001]
formats = pytest.mark.parametrize(
    "form",
    [{"bits": bits, "symmetric": kind} for bits in (8, 4) for kind in (True, False)],
    ids=str,
)


def round_trip(x, **form):
    codes, params = ops.quantize(x.to(DEVICE), groups=len(x), **form)
    return ops.dequantize(codes, params, groups=len(x), dtype=x.dtype, **form).cpu()


@pytest.mark.parametrize("case", golden.cases("quantize"))
def test_quantize_matches_cuda(running, case):
    groups, bits = case.settings["groups"], case.settings["bits"]
    with running("quantize_fp16"):
        result = ops.quantize(case.x.to(DEVICE), groups=groups, bits=bits, symmetric=case.symmetric)
    assert_matches_codes(result, case, share_off_by_one=0.002, params_tolerance=1e-6)


@pytest.mark.parametrize("case", golden.cases("swizzle_quant"))
def test_swizzle_quant_matches_cuda(running, case):
    given = case.settings
    with running("quantize_fp16"):
        result = ops.swizzle_quant(
            case.x.to(DEVICE),
            groups=given["groups"],
            nodes=given["nodes"],
            devices_per_node=given["devices"],
            slices=given["pipeline"],
            bits=given["bits"],
            symmetric=case.symmetric,
        )
    assert_matches_codes(result, case, share_off_by_one=0.002, params_tolerance=1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("bits", [8, 4])
@seeded
@given(
    size=st.sampled_from(GROUP_SIZES),
    groups=st.sampled_from([1, 3, 9]),
    symmetric=st.booleans(),
    offset=st.sampled_from([0, 0, 1]),
    magnitude=st.sampled_from([1e-3, 1.0, 1e3]),
    shift=st.sampled_from([0.0, -5.0, 5.0]),
)
def test_every_value_gets_the_nearest_code(
    running, dtype, bits, size, groups, symmetric, offset, magnitude, shift
):
    size += size % 2 * (bits == 4)
    x = ((randn(groups, size, seed=size) + shift) * magnitude).to(dtype)
    with running("quantize"):
        codes, params = ops.quantize(
            Guarded()(x, offset), groups=groups, bits=bits, symmetric=symmetric
        )
    assert codes.shape == (groups, size * bits // 8)
    assert params.shape == (groups, 1 if symmetric else 2)
    assert_encodes(codes, params, x.double(), bits, symmetric)


@seeded
@given(
    order=st.tuples(*[st.integers(1, 4)] * 3),
    per_slice=st.integers(1, 40),
    size=st.sampled_from([6, 64]),
)
def test_swizzle_quant_reorders_whole_slices(running, order, per_slice, size):
    nodes, devices, slices = order
    x = randn(nodes, devices, slices, per_slice, size, dtype=torch.float16)
    groups = x.numel() // size
    with running("quantize"):
        codes, params = ops.swizzle_quant(
            x.to(DEVICE),
            groups=groups,
            nodes=nodes,
            devices_per_node=devices,
            slices=slices,
            bits=4,
        )
    assert_encodes(codes, params, x.transpose(0, 2).reshape(groups, size).double(), 4, True)


@formats
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [10, 2048])
def test_a_non_finite_value_marks_its_group_and_no_other(running, form, dtype, size):
    x = randn(5, size, dtype=dtype)
    x[1, 0], x[2, size // 2], x[3, -1] = float("nan"), float("inf"), -float("inf")
    with running("dequantize"):
        finite = round_trip(x, **form).isfinite()
    assert finite[[0, 4]].all()
    assert not finite[1:4].any()


@formats
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_constant_groups_come_back_exactly(running, form, dtype):
    x = torch.tensor([0, 0.3, -0.3, 65000, 1e-7], dtype=dtype).view(-1, 1).repeat(1, 64)
    with running("dequantize"):
        assert torch.equal(round_trip(x, **form), x)


@formats
@pytest.mark.parametrize("magnitude", [1e-33, 3e38])
def test_the_ends_of_fp32s_range_survive(running, form, magnitude):
    x = torch.linspace(-1, 1, 64).view(1, -1) * magnitude
    with running("dequantize"):
        error = (round_trip(x, **form).double() - x).abs().max()
    assert error <= 1.001 * magnitude / 2 ** (form["bits"] - 1)


def test_a_transposed_input_is_read_in_its_logical_order(running):
    x = randn(16, 8).to(DEVICE).t()
    with running("quantize"):
        assert_encodes(*ops.quantize(x, groups=8), x.cpu().double(), 8, True)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((4, 6), {"groups": 5}, "24 elements do not split into groups=5"),
        ((4, 6), {"groups": 0}, "groups must be a whole number"),
        ((4, 6), {"groups": 2**31}, "past the limit"),
        ((0,), {"groups": 1}, "0 elements"),
        ((4, 6), {"groups": 4, "bits": 3}, "bits must be 4 or 8"),
        ((4, 6), {"groups": 8, "bits": 4}, "groups of 3, but bits=4 needs an even"),
        ((4, 3), {"groups": 2, "bits": 4}, "x's last dimension is 3"),
        ((4, 6), {"groups": 6, "nodes": 2, "devices_per_node": 2}, "groups=6 must be a multiple"),
        ((4, 6), {"groups": 6, "nodes": 0, "devices_per_node": 2}, "nodes must be"),
    ],
)
def test_an_impossible_argument_is_named(shape, arguments, message):
    op = ops.swizzle_quant if "nodes" in arguments else ops.quantize
    with pytest.raises(ValueError, match=message):
        op(torch.ones(shape, device=DEVICE), **arguments)


@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**18 + 2, 2**13, dtype=torch.float16, device=DEVICE)
    x[-3:] = randn(3, 2**13)
    codes, params = ops.quantize(x, groups=len(x))
    assert_encodes(codes[-3:], params[-3:], x[-3:].cpu().double(), 8, True)
    values = ops.dequantize(codes, params, groups=len(x))
    assert (values[-4:] - x[-4:]).abs().max() < 0.05
