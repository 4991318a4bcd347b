import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops.quantizer import bucket
from tests.rigs.ops import DEVICE, FLOATS, Guarded, randn, seeded

SIZES = st.sampled_from([1, 7, 128, 1000, 16384, 40_001])


def steps(values, levels):
    """The distance between neighbouring codes, for each element."""
    size = values.shape[-1]
    groups = torch.nn.functional.pad(values.abs(), (0, -size % bucket.GROUP))
    largest = groups.unflatten(-1, (-1, bucket.GROUP)).amax(-1)
    return (largest / levels).repeat_interleave(bucket.GROUP, -1)[..., :size]


def assert_within(found, exact, error):
    rounding = torch.finfo(found.dtype).eps * (exact.abs() + error)
    assert ((found.cpu().double() - exact).abs() <= error * 1.001 + rounding + 1e-7).all()


@seeded
@given(SIZES, st.sampled_from(FLOATS), st.integers(1, 4), st.integers(0, 7), st.booleans())
def test_rows_or_their_mean_come_back_within_half_a_code(running, size, dtype, ranks, offset, mean):
    values, guarded = randn(ranks, size, dtype=dtype), Guarded()
    first, zeros = size // 3, size // 5
    values[:, first : first + zeros] = 0
    rows = [[guarded(r[:first], offset), zeros, guarded(r[first + zeros :], 0)] for r in values]
    output = guarded(torch.ones((1 if mean else ranks) * size, dtype=dtype), offset).view(-1, size)
    with running("bucket_encode"):
        wire = bucket.encode(rows, size, output)
    with running("bucket_decode8"):
        bucket.decode(wire, output, 8)
    exact, error = values.double(), steps(values.double(), 127) / 2
    assert_within(output, *((exact.mean(0), error.mean(0)) if mean else (exact, error)))
    assert guarded.intact()


@seeded
@given(SIZES, st.sampled_from(FLOATS), st.sampled_from(FLOATS), st.integers(0, 7))
def test_a_difference_moves_weights_to_within_half_a_code(running, size, master, dtype, offset):
    guarded, before = Guarded(), randn(size, dtype=dtype)
    wanted = (before + randn(size, seed=1) / 4).to(master)
    weights = guarded(before, offset)
    with running("bucket_difference"):
        wire = bucket.encode_difference(guarded(wanted, 0), weights)
    with running("bucket_decode4"):
        bucket.decode(wire, weights[None], 4)
    assert_within(weights, wanted.double(), steps(wanted.double() - before.double(), 7) / 2)
    assert guarded.intact()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_value_spoils_its_own_group_alone(running, bad):
    values = randn(2, 3 * bucket.GROUP).to(DEVICE)
    values[1, bucket.GROUP + 5] = bad
    mean = torch.empty_like(values[:1])
    with running("bucket_"):
        bucket.decode(bucket.encode([[row] for row in values], values.shape[1], values), mean, 8)
    assert mean.isfinite().view(3, -1).all(1).tolist() == [True, False, True]
