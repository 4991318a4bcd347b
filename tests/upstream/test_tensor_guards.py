"""torch._C._dynamo.guards.TensorGuards is compiled, so only a call shows that it still fits."""

import pytest
import torch

from ds_xpu.ops.optimizers.rows import layout_check


@pytest.mark.filterwarnings("error:ds_xpu cannot keep launch plans")
def test_tensor_guards_still_tells_layouts_apart():
    square = torch.ones(2, 2)
    is_same = layout_check([square])
    assert is_same(square.clone())
    for other in square.t(), square.half(), square[:1], square.to("meta"):
        assert not is_same(other)
