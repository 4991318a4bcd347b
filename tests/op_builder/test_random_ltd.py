"""The op module through DeepSpeed's own autograd functions."""

import pytest
import torch
from deepspeed.ops.random_ltd import dropping_utils

from ds_xpu.op_builder.catalog import builder_class
from tests.rigs.ops import DEVICE, randn

BATCH, TOKENS, KEPT, CHANNELS = 3, 8, 5, 4


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_layer_sees_and_changes_only_the_kept_tokens(batch_first, monkeypatch):
    op = builder_class("RandomLTDBuilder")().load()
    monkeypatch.setattr(dropping_utils, "random_ltd_module", op)
    (ids,), _ = dropping_utils.gpt_sample_tokens(KEPT, TOKENS, BATCH, device=DEVICE)
    assert (ids.diff() > 0).all()
    factors = torch.ones(BATCH, TOKENS, CHANNELS, device=DEVICE)
    for sample, kept in enumerate(ids.tolist()):
        factors[sample, kept] = 3
    if not batch_first:
        factors = factors.transpose(0, 1)

    x = randn(*factors.shape).to(DEVICE).requires_grad_()
    everything, part = dropping_utils.GatherTokens.apply(x, ids, batch_first)
    y = dropping_utils.ScatterTokens.apply(everything, part * 3, ids, batch_first)
    y.sum().backward()

    assert torch.equal(y, x * factors)
    assert torch.equal(x.grad, factors)
