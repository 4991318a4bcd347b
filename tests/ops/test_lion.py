import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.op_builder.fused_lion import multi_tensor_lion
from ds_xpu.ops import lion_step
from ds_xpu.ops.optimizers.lion import partition_lion_step
from ds_xpu.ops.optimizers.partition import Partition
from tests.rigs import golden
from tests.rigs.ops import DEVICE, FLOATS, Guarded, assert_rounded, randn, seeded
from tests.rigs.partitions import BF16, Example, assert_stored, shapes


@pytest.mark.parametrize("case", golden.cases("lion"))
def test_matches_cuda(running, case):
    p = case.p0.to(DEVICE, copy=True)
    m, lr, decay = torch.zeros_like(p), case.settings["lr"], case.settings["weight_decay"]
    with running("lion_fp32"):
        for step, g in enumerate(case.grads.to(DEVICE), 1):
            multi_tensor_lion(65536, None, [[g], [p], [m]], lr, 0.9, 0.999, step, decay)
    torch.testing.assert_close(p.cpu(), case.p, rtol=0, atol=1e-5)


@seeded
@given(
    dtype=st.sampled_from(FLOATS),
    sizes=st.lists(st.integers(1, 20000), min_size=1, max_size=4),
    offset=st.integers(0, 2),
)
def test_matches_float64(running, dtype, sizes, offset):
    guarded = Guarded()
    before = [randn(3, size, seed=size, dtype=dtype) for size in sizes]
    after = [[guarded(tensor, offset) for tensor in tensors] for tensors in before]
    with running("lion"):
        lion_step(*zip(*after, strict=True), lr=0.1, betas=(0.75, 0.99), weight_decay=0.2)
    for old, (param, _, exp_avg) in zip(before, after, strict=True):
        p, g, m = old.double()
        assert_rounded(param, p * (1 - 0.1 * 0.2) - 0.1 * (0.75 * m + 0.25 * g).sign())
        assert_rounded(exp_avg, 0.99 * m + 0.01 * g)
    assert guarded.intact()


def test_an_update_of_zero_leaves_the_weight_alone(running):
    p = torch.ones(4, device=DEVICE)
    g = torch.tensor([0.0, -0.0, 1e-20, -1e-20], device=DEVICE)
    with running("lion"):
        lion_step([p], [g], [torch.zeros_like(p)], lr=0.5, betas=(0.9, 0.99))
    assert p.tolist() == [1, 1, 0.5, 1.5]


@seeded
@given(shape=shapes)
def test_a_partition_matches_float64(running, shape):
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
