import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops.quantizer import nf4
from tests.rigs.ops import DEVICE, FLOATS, Guarded, randn, seeded


@seeded
@given(st.sampled_from([1, 3, 65, 1031]), st.sampled_from(FLOATS))
def test_each_code_gives_its_level_times_its_scale(running, blocks, dtype):
    codes, scales = nf4.encode(randn(blocks, nf4.BLOCK_SIZE, dtype=dtype).to(DEVICE))
    output = (guarded := Guarded())(torch.full([2 * len(codes)], torch.nan, dtype=dtype))
    with running("nf4_decode"):
        nf4.decode_into(output, codes, scales)
    nibbles = torch.stack([codes.cpu() // 16, codes.cpu() % 16], 1).view(blocks, -1)
    exact = nf4.levels(torch.device("cpu"))[nibbles.long()] * scales.cpu()[:, None]
    assert torch.equal(output.cpu(), exact.flatten().to(dtype)) and guarded.intact()
    assert all(map(torch.equal, nf4.encode(output), (codes, scales)))


def test_the_codes_are_those_of_bitsandbytes():
    from bitsandbytes.functional import quantize_4bit

    values = randn(300, nf4.BLOCK_SIZE, dtype=torch.bfloat16)
    theirs, state = quantize_4bit(values, blocksize=nf4.BLOCK_SIZE, quant_type="nf4")
    codes, scales = nf4.encode(values)
    torch.testing.assert_close(nf4.levels(values.device), state.code)
    assert torch.equal(scales.float(), state.absmax)
    assert (codes != theirs.flatten()).float().mean() < 0.002  # values on a border


def test_a_block_of_zeros_stays_zero(running):
    codes, scales = nf4.encode(torch.zeros(nf4.BLOCK_SIZE, device=DEVICE))
    with running("nf4_decode"):
        assert not nf4.decode_into(torch.ones(nf4.BLOCK_SIZE, device=DEVICE), codes, scales).any()


def test_sizes_that_disagree_are_refused():
    codes, scales = nf4.encode(randn(2 * nf4.BLOCK_SIZE).to(DEVICE))
    with pytest.raises(ValueError, match="do not match"):
        nf4.decode_into(torch.empty(nf4.BLOCK_SIZE, device=DEVICE), codes, scales)
