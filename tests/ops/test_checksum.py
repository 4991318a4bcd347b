import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops.core.dispatch import torch_ops_only
from ds_xpu.ops.optimizers.checksum import checksum
from tests.rigs.ops import DEVICE, FLOATS, Guarded, randn, seeded

SIZES = st.sampled_from([0, 1, 3, 8, 17, 4096, 16385, 70001])


def of(*tensors):
    return int(checksum(tensors, torch.device(DEVICE)))


@seeded
@given(st.lists(st.tuples(SIZES, st.sampled_from(FLOATS), st.integers(0, 7)), max_size=5))
def test_matches_torchs_ops_wherever_the_tensors_lie(running, shapes):
    tensors = [
        Guarded()(randn(size, seed=seed, dtype=dtype), offset)
        for seed, (size, dtype, offset) in enumerate([*shapes, (9, torch.float32, 0)])
    ]
    with running("checksum"):
        found = of(*tensors)
    with torch_ops_only():
        assert found == of(torch.cat([each.view(torch.int16) for each in tensors]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_bit_two_signs_and_a_swap_each_show(running, dtype):
    x = randn(40000, dtype=dtype).to(DEVICE)
    bit, signs, swapped = x.clone(), x.clone(), x.clone()
    bit.view(torch.int16)[31234] ^= 1
    signs[:2] *= -1
    swapped[:8], swapped[8:16] = x[8:16], x[:8]
    with running("checksum"):
        assert len({of(each) for each in (x, x.clone(), bit, signs, swapped)}) == 4
