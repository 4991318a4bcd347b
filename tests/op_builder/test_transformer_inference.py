"""Each function through DeepSpeed's class for it. tests/features runs whole models."""

import math

import pytest
import torch
from deepspeed.ops.transformer.inference import DeepSpeedInferenceConfig, op_binding
from deepspeed.ops.transformer.inference.op_binding import base, workspace
from deepspeed.ops.transformer.inference.op_binding.bias_residual import BiasResidualOp
from deepspeed.ops.transformer.inference.op_binding.einsum_sec_sm_ecm import EinsumSecSmEcmOp
from deepspeed.ops.transformer.inference.op_binding.pad_transform import PadTransformOp
from deepspeed.utils.types import ActivationFuncType
from torch.nn import functional as F
from torch.testing import assert_close

from ds_xpu.op_builder.catalog import builder_class
from tests.rigs.ops import DEVICE

HEADS, WIDTH, TOKENS, THETA, SCALE = 4, 8, 7, 50.0, 0.3
HIDDEN = HEADS * WIDTH


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(base.BaseOp, "inference_module", builder_class("InferenceBuilder")().load())


def config(**options):
    options = {"dtype": torch.float32, "rope_theta": THETA} | options
    return DeepSpeedInferenceConfig(HIDDEN, heads=HEADS, layer_norm_eps=1e-3, **options)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def rotated(x, settings):
    """[batch, tokens, heads, width], one pair of channels at a time."""
    result, half = x.clone(), settings.rotary_dim // 2
    for token in range(TOKENS):
        for pair in range(half):
            i, j = (pair, pair + half) if settings.rotate_half else (2 * pair, 2 * pair + 1)
            angle = token * THETA ** (-pair / half)
            a, b = x[:, token, :, i], x[:, token, :, j]
            result[:, token, :, i] = a * math.cos(angle) - b * math.sin(angle)
            result[:, token, :, j] = a * math.sin(angle) + b * math.cos(angle)
    return result


def plain_attention(qkv, bias, kv_heads, settings):
    q, k, v = qkv.unflatten(-1, (-1, WIDTH)).split([HEADS, kv_heads, kv_heads], dim=2)
    q, k = rotated(q, settings), rotated(k, settings)
    k, v = (x.repeat_interleave(HEADS // kv_heads, dim=2) for x in (k, v))
    seen = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=DEVICE)
    seen = seen.tril() if settings.triangular_masking else seen
    seen = seen.triu(1 - settings.window_size) if settings.local_attention else seen
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * SCALE + bias
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def attend(settings, qkv, mask=None, kv_heads=-1):
    op, given = op_binding.SoftmaxContextOp(settings), torch.empty(1) if mask is None else mask
    no_mask, is_prompt = mask is None, qkv.size(1) > 1
    return op(qkv, given, HEADS, kv_heads, SCALE**0.5, no_mask, 0, 1, None, is_prompt, None, None)[
        0
    ]


def allocate(batch):
    op = workspace.WorkspaceOp(config())
    op.allocate_workspace(HIDDEN, HEADS, 1, batch, 1, 1, False, 0, TOKENS, 1)
    return op


ATTENTIONS = {
    "causal": {},
    "rotary by halves": {"rotary_dim": WIDTH, "rotate_half": True, "rotate_every_two": False},
    "partly rotary, by neighbours": {"rotary_dim": 4},
    "window": {"local_attention": True, "window_size": 3},
    "both ways": {"triangular_masking": False},
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kv_heads", [HEADS, 2, 1])
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_of_a_prompt_and_then_of_each_token(kind, kv_heads, masked):
    settings = config(**ATTENTIONS[kind])
    qkv, bias = randn(2, TOKENS, (HEADS + 2 * kv_heads) * WIDTH), randn(2, 1, 1, TOKENS) * masked
    expected = plain_attention(qkv, bias, kv_heads, settings)
    cache = allocate(batch=1)  # as a smaller first batch would leave it
    for prompt in (TOKENS, 4, 1) if settings.triangular_masking else (TOKENS,):
        cache.reset_cache()
        pieces = qkv.split([prompt] + [1] * (TOKENS - prompt), dim=1)
        outputs = [attend(settings, x, bias if masked else None, kv_heads) for x in pieces]
        assert_close(torch.cat(outputs, dim=1), expected)


def test_a_token_past_the_cache_is_refused():
    allocate(batch=1)
    attend(config(), randn(1, TOKENS, 3 * HIDDEN))
    with pytest.raises(ValueError, match="8 tokens do not fit max_out_tokens=7"):
        attend(config(), randn(1, 1, 3 * HIDDEN))


def test_a_prompts_cache_can_be_repeated_for_several_samples():
    cache, qkv = allocate(batch=2), randn(1, TOKENS, 3 * HIDDEN).repeat(2, 1, 1)
    attend(config(), qkv[:1, :-1])
    cache.repeat_kv_cache(1, 2)
    assert_close(attend(config(), qkv[:, -1:]), plain_attention(qkv, 0, HEADS, config())[:, -1:])


def test_softmax_keeps_to_the_window():
    scores, nothing = randn(2, HEADS, TOKENS, TOKENS), torch.empty(1)
    seen = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=DEVICE).tril().triu(-2)
    expected = (scores * SCALE).masked_fill(~seen, -torch.inf).softmax(-1)
    op = op_binding.SoftmaxOp(config())
    assert_close(op(scores, nothing, nothing, True, False, True, 3, False, SCALE, 0), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16])
def test_linear_layer(dtype, transposed):
    shapes = (2, 3, HIDDEN), (HIDDEN, 3 * HIDDEN), (3 * HIDDEN,)
    x, weight, bias = (randn(*shape).round().to(dtype) for shape in shapes)
    op = op_binding.LinearOp(config(dtype=dtype, transposed_mode=transposed))
    stored = weight.T.contiguous() if transposed else weight
    assert torch.equal(op(x, stored, bias, False, False, HEADS), x @ weight)

    heads = op(x, stored, bias, True, True, HEADS)
    assert heads.shape == (3, 2, HEADS, 3, 32) and not heads[..., WIDTH:].any()
    assert torch.equal(heads[..., :WIDTH].permute(1, 3, 0, 2, 4).flatten(2), x @ weight + bias)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("after_attention", [False, True])
@pytest.mark.parametrize("activation", ["GELU", "ReLU"])
def test_the_mlps(activation, after_attention, transposed):
    x, residual = randn(2, 2, 3, HIDDEN)
    x_bias, gamma, beta = randn(3, HIDDEN)
    up, up_bias, down = randn(HIDDEN, 5), randn(5), randn(5, HIDDEN)
    normed = F.layer_norm(residual + after_attention * (x + x_bias), [HIDDEN], gamma, beta, 1e-3)
    inner = normed @ up + up_bias
    expected = {"GELU": F.gelu(inner, approximate="tanh") @ down, "ReLU": inner.relu() @ down}

    settings = config(
        mlp_act_func_type=ActivationFuncType[activation],
        mlp_after_attn=after_attention,
        transposed_mode=transposed,
    )
    up, down = (up.T, down.T) if transposed else (up, down)
    outputs = op_binding.MLPGemmOp(settings)(x, residual, up, down, x_bias, up_bias, gamma, beta)
    unnormed = op_binding.GELUGemmOp(settings)(normed, up, up_bias, down)
    wanted = [expected[activation], normed, expected["GELU"]]
    assert_close([*outputs, unnormed], wanted, atol=1e-4, rtol=1e-5)


def test_the_helpers_of_expert_layers():
    routes, tokens, bias = randn(5, 2, 3), randn(5, 4), randn(4)
    routed = (routes[..., None] * tokens[:, None, None]).sum(0)
    assert_close(EinsumSecSmEcmOp(config())(routes, tokens), routed)
    add = BiasResidualOp(config())
    assert_close(add(tokens, 2 * tokens, bias), 3 * tokens + bias)
    assert_close(add(tokens, 2 * tokens, torch.full([1], torch.nan)), 3 * tokens)


@pytest.mark.parametrize(("pad", "keys", "width"), [(False, 5, WIDTH), (True, 128, 32)])
def test_pad_transform_splits_heads_and_pads_with_zeros(pad, keys, width):
    given = randn(2, 3, HIDDEN), randn(2, 5, HIDDEN), randn(2, 5, HIDDEN)
    results = PadTransformOp()(*given, HEADS, pad)
    for x, result, length in zip(given, results, [3, keys, keys], strict=True):
        expected = torch.zeros(2, HEADS, length, width, device=DEVICE)
        for head, columns in enumerate(x.split(WIDTH, dim=-1)):
            expected[:, head, : x.size(1), :WIDTH] = columns
        assert torch.equal(result, expected)
