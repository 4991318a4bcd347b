import pytest
import torch
from deepspeed.ops.deepspeed4science import evoformer_attn
from torch.utils._python_dispatch import TorchDispatchMode

from ds_xpu.op_builder.catalog import builder_class
from tests.rigs.ops import DEVICE

BATCH, SEQUENCES, LENGTH, HEADS, WIDTH = 2, 3, 37, 2, 8


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    monkeypatch.setattr(evoformer_attn, "kernel_", builder_class("EvoformerAttnBuilder")().load())


def inputs(dtype):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, BATCH, SEQUENCES, LENGTH, HEADS, WIDTH)
    key_bias = torch.randn(BATCH, SEQUENCES, 1, 1, LENGTH)
    key_bias[..., -5:] = -1e4
    pair_bias = torch.randn(BATCH, 1, HEADS, LENGTH, LENGTH)
    return [x.to(DEVICE, dtype).requires_grad_() for x in (q, k, v, key_bias, pair_bias)]


def scores_of(q, k, *biases):
    return torch.einsum("bnqhd,bnkhd->bnhqk", q, k) / WIDTH**0.5 + sum(biases)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.half, 2e-3), (torch.bfloat16, 1e-2)]
)
@pytest.mark.parametrize("present", [(0, 0), (1, 0), (0, 1), (1, 1)], ids=str)
def test_output_and_gradients_are_those_of_plain_attention(dtype, tolerance, present):
    q, k, v, *biases = inputs(dtype)
    biases = [bias if wanted else None for bias, wanted in zip(biases, present, strict=True)]
    leaves = [q, k, v, *(bias for bias in biases if bias is not None)]
    output = evoformer_attn.DS4Sci_EvoformerAttention(q, k, v, biases)
    grad = torch.randn_like(output)

    q, k, v, *biases = exact = [x.detach().cpu().double().requires_grad_() for x in leaves]
    expected = torch.einsum("bnhqk,bnkhd->bnqhd", scores_of(q, k, *biases).softmax(-1), v)
    torch.testing.assert_close(
        [output, *torch.autograd.grad(output, leaves, grad)],
        [expected, *torch.autograd.grad(expected, exact, grad.cpu().double())],
        atol=tolerance,
        rtol=tolerance,
        check_dtype=False,
        check_device=False,
    )


def test_the_log_of_each_rows_sum_is_filled():
    q, k, v, *biases = (x.detach() for x in inputs(torch.float32))
    lse = torch.empty(BATCH * SEQUENCES, HEADS, 64, device=DEVICE)
    evoformer_attn.kernel_.attention(q, k, v, *biases, torch.empty_like(q), lse)
    expected = scores_of(q, k, *biases).logsumexp(-1).flatten(0, 1)
    torch.testing.assert_close(lse[..., :LENGTH], expected)


def test_no_tensor_is_larger_than_the_inputs():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    q, k, v, *biases = leaves = inputs(torch.float32)
    with Watch():
        evoformer_attn.DS4Sci_EvoformerAttention(q, k, v, biases).sum().backward()
    all_scores = BATCH * SEQUENCES * HEADS * LENGTH**2
    assert max(sizes) <= max(x.numel() for x in leaves) <= all_scores / 3
