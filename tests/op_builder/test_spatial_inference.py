import pytest
import torch
from deepspeed.ops.transformer.inference import bias_add

from ds_xpu.op_builder.catalog import builder_class
from tests.rigs.ops import DEVICE


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    op = builder_class("SpatialInferenceBuilder")().load()
    monkeypatch.setattr(bias_add, "spatial_cuda_module", op)


@pytest.mark.parametrize("terms", [2, 3, 4])
@pytest.mark.parametrize("shape", [(2, 4, 4, 4), (2, 4, 4)], ids=["image", "sequence"])
def test_biases_go_by_channel(shape, terms):
    def draw(*size):
        return torch.randint(-99, 99, size).to(DEVICE, torch.half)

    channels_last = [draw(*shape), draw(4), draw(*shape), draw(4)][:terms]
    given = [x.movedim(-1, 1) if x.dim() == 4 else x for x in channels_last]
    expected = sum(channels_last)

    result = bias_add.nhwc_bias_add(*given)
    assert result.stride() == given[0].stride()
    assert torch.equal(result.movedim(1, -1) if len(shape) == 4 else result, expected)
    assert torch.equal(sum(channels_last), expected), "an input was changed"


def test_a_bias_of_another_length_is_refused():
    with pytest.raises(ValueError, match="1 elements does not fit 4 channels"):
        bias_add.nhwc_bias_add(torch.ones(2, 3, 4), torch.ones(1))
