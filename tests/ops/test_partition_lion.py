import torch
from hypothesis import given

from ds_xpu.ops.partition import Partition
from ds_xpu.ops.partition_lion import partition_lion_step
from tests.rigs.ops import DEVICE, randn, seeded
from tests.rigs.partitions import BF16, Example, assert_stored, shapes


@seeded
@given(shape=shapes)
def test_matches_float64(running, shape):
    example = Example(**shape)
    before = randn(example.size, seed=1, dtype=example.dtype)
    moment = example.guarded(before)
    with running("partition_lion"):
        partition_lion_step(example.partition, moment, lr=0.1, betas=(0.5, 0.9), weight_decay=0.3)
    p, g, m = (tensor.double() for tensor in (example.master, example.gradient, before))
    assert_stored(example.partition.master, p - 0.1 * ((m + g).sign() + 0.3 * p))
    assert_stored(moment, 0.9 * m + 0.1 * g)
    example.assert_weight_is_the_master()


def test_small_updates_reach_a_bf16_master(running):
    master, grad, moment = torch.ones(3, 2**14, dtype=BF16, device=DEVICE)
    with running("partition_lion_bf16"):
        for step in range(1, 51):
            partition = Partition(master, [grad], 1.0, None)
            partition_lion_step(partition, moment, lr=1e-4, betas=(0.9, 0.99), step=step)
    moved = 1 - master.cpu().double()
    assert abs(moved.mean() / 5e-3 - 1) < 0.03
    # The same noise at every step would move a few weights a long way.
    assert moved.max() < 0.05
