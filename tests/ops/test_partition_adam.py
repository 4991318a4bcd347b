import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops import adam_step
from ds_xpu.ops.partition import Partition
from ds_xpu.ops.partition_adam import partition_adam_step
from tests.ops.test_adam import HYPER, reference, state
from tests.rigs.ops import DEVICE, seeded
from tests.rigs.partitions import BF16, FP32, Example, assert_stored, shapes


@seeded
@given(shape=shapes, decoupled=st.booleans())
def test_matches_float64(running, shape, decoupled):
    example, options = Example(**shape), {**HYPER, "weight_decay": 0.1, "decoupled": decoupled}
    before = state(example.size, example.dtype, seed=1)[2:]
    moments = [example.guarded(moment) for moment in before]
    with running("partition_adam"):
        partition_adam_step(example.partition, *moments, **options)
    exact = reference([example.master, example.gradient, *before], **options)
    for actual, wanted in zip([example.partition.master, *moments], exact, strict=True):
        assert_stored(actual, wanted)
    example.assert_weight_is_the_master()


def test_a_bf16_master_rounds_as_adam_step_does_however_the_gradient_is_cut(running):
    example = Example((BF16, BF16), [(size % 9, size % 2) for size in range(3000)])
    moments = [moment.to(DEVICE) for moment in state(example.size, BF16)[2:]]
    flat = [example.master, example.gradient.to(BF16), *moments]
    whole = [[tensor.to(DEVICE, copy=True)] for tensor in flat]
    adam_step(*whole, **HYPER, rounding_seeds=[7])
    with running("partition_adam_bf16_bf16"):
        partition_adam_step(example.partition, *moments, **HYPER, rounding_seed=7)
    # A compiler may fuse other multiply-adds in each, which tips a rare element.
    assert (example.partition.master != whole[0][0]).float().mean() < 1e-3


def test_an_empty_partition_is_no_error(running):
    empty = torch.empty(0, device=DEVICE)
    partition_adam_step(Partition(empty, [], 1.0, None), empty, empty, **HYPER)
    assert empty.numel() == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"grads": [*p.grads, 1]}, "grads has 9 elements, but the master 8"),
        (lambda p: {"grads": [-1, *p.grads]}, "-1 zeros"),
        (lambda p: {"grads": [p.grads[0], p.grads[1].half()]}, r"grads\[1\] is torch.float16"),
        (lambda p: {"grads": [p.grads[0][::2]]}, r"grads\[0\] must be contiguous"),
        (lambda p: {"weight": p.master.repeat(2)}, "weight has 16 elements"),
        (lambda p: {"master": p.master.half()}, "master is torch.float16"),
        (lambda p: {"master": p.master[:7]}, "exp_avg has 8 elements"),
    ],
)
def test_a_bad_partition_is_named_before_anything_is_written(change, message):
    example = Example((FP32, FP32), [(3, 0)])
    partition = example.partition._replace(**change(example.partition))
    with pytest.raises((TypeError, ValueError), match=message):
        partition_adam_step(partition, *torch.ones(2, 8, device=DEVICE), **HYPER)
    assert torch.equal(example.partition.master.cpu(), example.master)
