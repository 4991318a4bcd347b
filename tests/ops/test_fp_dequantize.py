import pytest
import torch

from ds_xpu import ops
from tests.rigs import minifloats
from tests.rigs.minifloats import LARGEST, every_format, spread_out
from tests.rigs.ops import DEVICE


@every_format
def test_every_code_decodes_to_its_value(running, format):
    values = minifloats.code_values(format)
    assert values.max() == LARGEST[format]
    rows = minifloats.to_rows(torch.arange(len(values))[None], torch.tensor([[0.25]]), format)
    with running("fp_dequantize"):
        back = ops.fp_dequantize(rows.to(DEVICE), format=format, group_size=len(values))
    assert torch.equal(back.cpu().double()[0], values / 4)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_indexes_pick_slices(running, index_type):
    rows = ops.fp_quantize(spread_out(5, 3, 64).to(DEVICE), group_size=64).view(5, 3, -1)
    indexes = torch.tensor([4, 9, 0, 9, 4, 9, 2], dtype=index_type, device=DEVICE)[::2]
    with running("fp_dequantize"):
        picked = ops.fp_dequantize(rows, group_size=64, indexes=indexes)
    assert torch.equal(picked, ops.fp_dequantize(rows, group_size=64)[[4, 0, 4, 2]])


@pytest.mark.parametrize("index", [5, -1, 2**32])
def test_an_index_out_of_range_is_refused_before_any_write(index):
    rows, out = torch.zeros(5, 12, device=DEVICE).byte(), torch.ones(2, 8, device=DEVICE)
    indexes = torch.tensor([0, index], device=DEVICE)
    with pytest.raises(IndexError, match=f"index {index} is out of range for 5 slices"):
        ops.fp_dequantize(rows, group_size=8, indexes=indexes, out=out)
    assert out.all()
