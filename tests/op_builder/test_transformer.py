"""DeepSpeedTransformerLayer against torch's own encoder layer."""

from functools import partial

import pytest
import torch
from deepspeed.ops.transformer import transformer
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ds_xpu.op_builder.catalog import builder_class
from tests.rigs.ops import DEVICE

WIDTH, HEADS, INNER, EPS = 16, 2, 24, 1e-3
MEMORY_OPTIONS = dict.fromkeys(
    ["normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"], True
)


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    for name, builder in [
        ("transformer", "TransformerBuilder"),
        ("stochastic_transformer", "StochasticTransformerBuilder"),
    ]:
        monkeypatch.setattr(transformer, f"{name}_cuda_module", builder_class(builder)().load())


def make_layer(attention_dropout=0.0, hidden_dropout=0.0, heads=HEADS, **options):
    torch.manual_seed(0)
    config = transformer.DeepSpeedTransformerConfig(
        2, WIDTH, INNER, heads, attention_dropout, hidden_dropout, 1, 0.02, EPS, **options
    )
    layer = transformer.DeepSpeedTransformerLayer(config)
    for param in layer.parameters():
        param.data.normal_(std=0.3)
    return layer.to(DEVICE, torch.half if config.fp16 else torch.float32)


def torch_layer(ours):
    """With our weights, and its parameters in the order of ours."""
    norm_first = ours.config.pre_layer_norm
    gelu = partial(F.gelu, approximate="tanh")
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, INNER, 0.0, gelu, EPS, batch_first=True, norm_first=norm_first, device=DEVICE
    )
    middle, outer = (layer.norm2, layer.norm1) if norm_first else (layer.norm1, layer.norm2)
    modules = [layer.self_attn, middle, layer.linear1, layer.linear2, outer]
    params = [param for module in modules for param in module.parameters()]
    for theirs, param in zip(params, ours.parameters(), strict=True):
        theirs.data.copy_(param)
    return layer, params


def batch(length, dtype=torch.float32):
    mask = torch.zeros(2, 1, 1, length, device=DEVICE, dtype=dtype)
    mask[1, ..., -3:] = -10000
    return torch.randn(2, length, WIDTH).to(DEVICE, dtype).requires_grad_(), mask


@pytest.mark.parametrize("length", [16, 11])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize(
    "options", [{}, MEMORY_OPTIONS, {"stochastic_mode": True}, {"fp16": True}], ids=str
)
def test_output_and_gradients_are_torchs(options, norm_first, length):
    layer = make_layer(pre_layer_norm=norm_first, **options)
    reference, params = torch_layer(layer)
    x, mask = batch(length, layer.norm_w.dtype)
    output = layer(x, mask)
    expected = reference(x.float(), src_key_padding_mask=mask[:, 0, 0].float())
    grad = torch.randn_like(output)

    tolerance = 2e-2 if layer.config.fp16 else 1e-4
    torch.testing.assert_close(
        [output, *torch.autograd.grad(output, [x, *layer.parameters()], grad)],
        [expected, *torch.autograd.grad(expected, [x, *params], grad.float())],
        atol=tolerance,
        rtol=tolerance,
        check_dtype=False,
    )


@pytest.mark.parametrize("dropouts", [(0.5, 0.0), (0.0, 0.5)], ids=["attention", "hidden"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradient_is_that_of_the_units_which_dropout_kept(dropouts, checkpointed):
    layer = make_layer(*dropouts)
    x, mask = batch(16)
    direction, weights = torch.randn_like(x), torch.randn_like(x)

    def loss(x):
        torch.manual_seed(1)
        output = checkpoint(layer, x, mask, use_reentrant=False) if checkpointed else layer(x, mask)
        return (output * weights).sum()

    slope = (loss(x + 1e-2 * direction) - loss(x - 1e-2 * direction)).item() / 2e-2
    next_draw = torch.rand(1, device=DEVICE), torch.rand(1, device=DEVICE)
    value = loss(x)
    assert torch.rand(1, device=DEVICE) == next_draw[0]
    value.backward()
    assert torch.rand(1, device=DEVICE) == next_draw[1], "backward moved the generator"
    assert (x.grad * direction).sum().item() == pytest.approx(slope, rel=2e-3)

    assert not torch.allclose(layer(x, mask), layer(x, mask))
    torch.testing.assert_close(layer.eval()(x, mask), make_layer()(x, mask))


def test_heads_that_do_not_divide_the_width_are_refused():
    with pytest.raises(ValueError, match="hidden_size=16 does not split into heads=3"):
        make_layer(heads=3)
