import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops.optimizers.square_sums import norm_of, square_sums
from tests.rigs.ops import DEVICE, FLOATS, Guarded, randn, seeded

SIZES = st.sampled_from([0, 1, 3, 8, 17, 4096, 16385, 32768, 70001])


def norm(tensors):
    return norm_of(square_sums(tensors, torch.device(DEVICE)).tolist())


def exact_norm(tensors):
    return math.sqrt(sum(tensor.cpu().double().square().sum() for tensor in tensors))


@seeded
@given(st.lists(st.tuples(SIZES, st.sampled_from(FLOATS), st.integers(0, 7)), max_size=5))
def test_matches_float64_and_repeats(running, shapes):
    tensors = [
        Guarded()(randn(size, seed=seed, dtype=dtype), offset)
        for seed, (size, dtype, offset) in enumerate([*shapes, (9, torch.float32, 0)])
    ]
    with running("square_sums"):
        first = norm(tensors)
    assert first == pytest.approx(exact_norm(tensors), rel=2e-6)
    assert first == norm(tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_finite_size_overflows_or_underflows(running, dtype):
    for exponent in range(-36, 38):
        tensors = [(randn(3000) * 10.0**exponent).to(DEVICE, dtype)]
        with running("square_sums"):
            assert norm(tensors) == pytest.approx(exact_norm(tensors), rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_one_element_that_is_not_finite_shows(running, dtype, bad):
    for place in (0, 20000, -1):
        tensors = [Guarded()(randn(size, dtype=dtype), 1) for size in (50, 40002)]
        tensors[1][place] = bad
        with running("square_sums"):
            assert str(norm(tensors)) == str(abs(bad))


def test_sums_add_up_across_calls(running):
    parts = [randn(100).to(DEVICE) * scale for scale in (1e-25, 1e25, 3e25)]
    with running("square_sums"):
        total = sum(square_sums([part], part.device) for part in parts)
    assert norm_of(total.tolist()) == pytest.approx(exact_norm(parts), rel=1e-6)


def test_gaps_are_skipped_and_nothing_has_a_norm_of_zero():
    matrix = randn(8, 6).to(DEVICE)
    assert norm([matrix[:, ::2], matrix.t()]) == pytest.approx(exact_norm([matrix[:, ::2], matrix]))
    assert norm([]) == norm([matrix[:0]]) == norm([matrix * 0]) == 0
