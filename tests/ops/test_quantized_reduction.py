import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu import ops
from tests.rigs import golden
from tests.rigs.ops import (
    DEVICE,
    Guarded,
    assert_encodes,
    assert_matches_codes,
    decode,
    randn,
    random_codes,
    seeded,
)


@pytest.mark.parametrize("case", golden.cases("quantized_reduction"))
def test_matches_cuda(running, case):
    given = dict(case.settings)
    inputs = (case.q_in.to(DEVICE), case.params_in.to(DEVICE))
    with running("quantized_reduction"):
        result = ops.quantized_reduction(*inputs, pieces=given.pop("devices"), **given)
    # CUDA sums in fp16.
    assert_matches_codes(result, case, share_off_by_one=0.03, params_tolerance=2e-3)


@pytest.mark.parametrize("bits", [8, 4])
@seeded
@given(
    size=st.sampled_from([3, 4, 64, 500, 2048, 8200]),
    counts=st.sampled_from([(1, 1), (6, 6), (6, 6), (6, 2), (2, 6), (2, 3)]),
    pieces=st.sampled_from([1, 2, 4, 5, 12]),
    symmetric=st.booleans(),
    offset=st.sampled_from([0, 0, 1]),
)
def test_is_the_true_sum(running, bits, size, counts, pieces, symmetric, offset):
    in_groups, out_groups = pieces * counts[0], counts[1]
    codes = random_codes(pieces * 6 * size)
    params = randn(in_groups, 1 if symmetric else 2).abs() * 1e4  # fp16 could not hold the sum
    with running(f"quantized_reduction_int{bits}"):
        result = ops.quantized_reduction(
            Guarded()(codes, offset),
            params.to(DEVICE),
            in_groups=in_groups,
            out_groups=out_groups,
            pieces=pieces,
            bits=bits,
            symmetric=symmetric,
        )
    exact = decode(codes, params, in_groups, bits).view(pieces, out_groups, -1).sum(dim=0)
    assert_encodes(*result, exact, bits, symmetric)


def test_an_overflow_in_one_piece_reaches_the_sum(running):
    x = randn(4, 64)
    x[3, 5] = float("inf")
    with running("quantized_reduction"):
        summands = ops.quantize(x.to(DEVICE), groups=4, bits=4)
        total = ops.quantized_reduction(
            summands[0].flatten(), summands[1], in_groups=4, out_groups=2, pieces=2, bits=4
        )
    finite = ops.dequantize(*total, groups=2, bits=4).view(2, 64).isfinite()
    assert finite[0].all()
    assert not finite[1].any()


@pytest.mark.parametrize("size", [30, 64, 8224])
@pytest.mark.parametrize("scales", [(float("nan"), 1.0), (float("inf"), 1.0), (3e38, 3e38)])
def test_one_sum_that_is_not_finite_marks_its_group(running, size, scales):
    """With the last scales, two terms overflow in opposite directions, unless they are fused."""
    codes = torch.zeros(2, 2, size, dtype=torch.int8)
    codes[:, 0, 17] = torch.tensor([100, -100])
    params = torch.tensor([scales[0], 1, scales[1], 1])
    with running("quantized_reduction"):
        _, sum_params = ops.quantized_reduction(
            codes.flatten().to(DEVICE), params.to(DEVICE), in_groups=4, out_groups=2, pieces=2
        )
    assert sum_params.isfinite().flatten().tolist() == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pieces": 3}, "in_groups=4 must be a multiple of pieces=3"),
        ({"pieces": 0}, "pieces must be"),
        ({"out_groups": 3}, "8 elements do not split into out_groups=3"),
        ({"in_groups": 8}, "params has 4 values"),
    ],
)
def test_an_impossible_argument_is_named(changes, message):
    inputs = (random_codes(16).to(DEVICE), torch.ones(4, device=DEVICE))
    with pytest.raises(ValueError, match=message):
        ops.quantized_reduction(
            *inputs, **{"in_groups": 4, "out_groups": 2, "pieces": 2, **changes}
        )
