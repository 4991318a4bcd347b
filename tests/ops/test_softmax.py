import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops.attention.softmax import Dropout, Scores, gain, softmax
from ds_xpu.ops.core.checks import FLOAT_NAMES
from tests.rigs.ops import DEVICE, FLOATS, randn, seeded


def spans_of(*pairs):
    return torch.tensor([pairs], dtype=torch.int32, device=DEVICE)


@seeded
@given(st.sampled_from([8, 136, 2056, 9000]), st.sampled_from(FLOATS), st.sampled_from([0, 0.3]))
def test_matches_autograd(running, keys, dtype, rate):
    values, upstream, bias = (
        randn(6 * keys, seed=n).view(1, 2, 3, keys).to(DEVICE) for n in range(3)
    )
    spans = spans_of((16, keys + 16), (19, keys + 13), (0, 0))
    dropout = Dropout(rate, spans[0, 1].clone(), 2**32 - 2, 11) if rate else None
    scores = Scores(values, 3.0, spans, 16, bias[:, :1], dropout)
    with running("softmax_backward"):
        found = softmax(scores, dtype, upstream)
    with running(f"softmax_{FLOAT_NAMES[dtype]}"):
        found += softmax(scores, dtype)

    logits = (values * 3 + bias[:, :1]).cpu().double().requires_grad_()
    weights = torch.zeros_like(logits)
    weights[:, :, 0], weights[:, :, 1, 3:-3] = (
        logits[:, :, 0].softmax(-1),
        logits[:, :, 1, 3:-3].softmax(-1),
    )
    weights = weights * dropout.kept(values.shape, 16).cpu() if dropout else weights
    weights.backward(upstream.cpu().double())
    truths = weights * gain(dtype), logits.grad, weights * gain(dtype)
    for ours, truth in zip(found, truths, strict=True):
        tolerance = max(torch.finfo(dtype).eps, 2e-5)
        torch.testing.assert_close(ours.cpu().double(), truth, rtol=tolerance, atol=2e-6)


def test_a_nan_that_is_seen_spoils_its_row_alone(running):
    values = torch.zeros(1, 1, 2, 8, device=DEVICE)
    values[..., 7] = torch.nan
    with running("softmax_fp32"):
        (found,) = softmax(Scores(values, 1.0, spans_of((0, 4), (0, 8))), torch.float32)
    assert found[0, 0, 0].tolist() == [0.25] * 4 + [0] * 4
    assert found[0, 0, 1].isnan().all()


def test_a_row_that_ends_inside_a_pack_is_refused():
    with pytest.raises(ValueError, match="whole, aligned packs"):
        softmax(Scores(torch.zeros(1, 1, 1, 12, device=DEVICE), 1.0, spans_of((0, 4))), torch.half)
