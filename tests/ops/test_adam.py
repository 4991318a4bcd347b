import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.op_builder.fused_adam import multi_tensor_adam
from ds_xpu.ops import adam_step
from ds_xpu.ops.optimizers.adam import partition_adam_step
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.runtime.kernels import launch_counts
from tests.rigs import golden
from tests.rigs.ops import DEVICE, FLOATS, Guarded, assert_rounded, launching, randn, seeded
from tests.rigs.partitions import BF16, FP32, Example, assert_stored, shapes

HYPER = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "step": 3}
SIZES = st.sampled_from([0, 1, 7, 8, 17, 1023, 1024, 2049, 16384, 16385, 40001])


def state(size, dtype=torch.float32, seed=0):
    p, g, m, v = randn(4, size, seed=seed)
    return [tensor.to(dtype) for tensor in (p, g, m, v.abs() + 0.1)]


def on_device(tensors):
    return [[tensor.to(DEVICE, copy=True)] for tensor in tensors]


def reference(tensors, lr, betas, eps, step, weight_decay=0, decoupled=True, bias_correction=True):
    p, g, m, v = (tensor.double() for tensor in tensors)
    g = g if decoupled else g + weight_decay * p
    m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
    c1, c2 = (1 - beta**step if bias_correction else 1 for beta in betas)
    update = (m / c1) / ((v / c2).sqrt() + eps)
    return p - lr * (update + weight_decay * p * decoupled), m, v


@pytest.mark.parametrize("case", golden.cases("adam"))
def test_matches_cuda(running, case):
    p = case.p0.to(DEVICE, copy=True)
    m, v = torch.zeros_like(p), torch.zeros_like(p)
    given = {"adam_w_mode": True, "bias_correction": True, **case.settings}
    with running("adam_fp32"):
        for step, g in enumerate(case.grads.to(DEVICE), 1):
            modes = (given["adam_w_mode"], given["bias_correction"], given["weight_decay"])
            tensors = [[g], [p], [m], [v]]
            multi_tensor_adam(65536, None, tensors, given["lr"], 0.9, 0.999, 1e-8, step, *modes)
    torch.testing.assert_close(p.cpu(), case.p, rtol=0, atol=1e-5)


@seeded
@given(
    dtype=st.sampled_from(FLOATS),
    shapes=st.lists(st.tuples(SIZES, st.sampled_from([0, 0, 1, 3])), max_size=5),
    misplaced=st.integers(0, 3),
    step=st.integers(1, 10**6),
    weight_decay=st.sampled_from([0.0, 0.1]),
    decoupled=st.booleans(),
    bias_correction=st.booleans(),
)
def test_matches_float64(running, dtype, shapes, misplaced, **options):
    guarded, options = Guarded(), {**HYPER, **options}
    shapes = [*shapes, (33, 0)]
    before = [state(size, dtype, seed) for seed, (size, _) in enumerate(shapes)]
    after = [
        [guarded(tensor, offset * (role == misplaced)) for role, tensor in enumerate(tensors)]
        for tensors, (_, offset) in zip(before, shapes, strict=True)
    ]
    with running("adam"):
        adam_step(*zip(*after, strict=True), **options)
    for old, (p, g, m, v) in zip(before, after, strict=True):
        for actual, exact in zip((p, m, v), reference(old, **options), strict=True):
            assert_rounded(actual, exact)
        assert torch.equal(g.cpu(), old[1])
    assert guarded.intact()


def test_a_thousand_tensors_take_one_launch():
    before = [state(size % 50, seed=size) for size in range(1000)]
    after = [[tensor.to(DEVICE, copy=True) for tensor in tensors] for tensors in before]
    counts = launch_counts()
    adam_step(*zip(*after, strict=True), **HYPER)
    assert launch_counts() - counts == {"adam_fp32": 1}
    exact = torch.cat([reference(tensors, **HYPER)[0] for tensors in before])
    assert_rounded(torch.cat([tensors[0] for tensors in after]), exact)


def test_nothing_to_update_launches_nothing():
    counts = launch_counts()
    adam_step([], [], [], [], **HYPER)
    adam_step(*on_device(state(0)), **HYPER)
    assert launch_counts() == counts


def test_channels_last(running):
    before = [tensor.view(2, 3, 4, 5) for tensor in state(120)]
    after = on_device(tensor.contiguous(memory_format=torch.channels_last) for tensor in before)
    with running("adam"):
        adam_step(*after, **HYPER)
    assert_rounded(after[0][0], reference(before, **HYPER)[0])


@pytest.mark.parametrize(
    ("dtype", "seeds"), [*((dtype, None) for dtype in FLOATS), (torch.bfloat16, [1])]
)
def test_nan_and_infinity_reach_only_their_own_weights(running, dtype, seeds):
    tensors = state(100, dtype)
    tensors[1][[3, 50, 99]] = torch.tensor([float("nan"), float("inf"), -float("inf")]).to(dtype)
    tensors = on_device(tensors)
    with running("adam"):
        adam_step(*tensors, **HYPER, rounding_seeds=seeds)
    assert (~tensors[0][0].cpu().isfinite()).nonzero().flatten().tolist() == [3, 50, 99]


def stochastic_step(before, seed, offset=0, **changes):
    after = [[Guarded()(tensor, offset)] for tensor in before]
    adam_step(*after, **{**HYPER, **changes}, rounding_seeds=[seed])
    return torch.stack([after[role][0].cpu() for role in (0, 2, 3)])


def test_stochastic_rounding_is_unbiased_and_independent(running):
    before = [torch.full([2**17], value, dtype=torch.bfloat16) for value in (1, 0.3, 0.11, 0.7)]
    with running("adam_bf16_stochastic"):
        rounded = stochastic_step(before, seed=5).double()
    exact = torch.stack(reference(before, **HYPER))
    for values, wanted in zip(rounded, exact[:, 0], strict=True):
        below, above = values.unique()
        assert below < wanted < above
        assert abs(values.mean() - wanted) < 0.01 * (above - below)
    neighbours = torch.cat([rounded, rounded[:1].roll(1)])
    assert (neighbours.corrcoef() - torch.eye(4)).abs().max() < 0.02


def test_noise_depends_on_seed_step_and_element_alone(request):
    before, options = state(20001, torch.bfloat16), {"bias_correction": False}
    with launching("adam_bf16_stochastic"):
        first = stochastic_step(before, 2**63 + 9, **options)
    assert torch.equal(first, stochastic_step(before, 2**63 + 9, offset=1, **options))
    for seed, step in [(2**63 + 8, 3), (9, 3), (2**63 + 9, 4)]:
        assert (first != stochastic_step(before, seed, step=step, **options))[
            0
        ].float().mean() > 0.1

    in_company = [[*a, *b] for a, b in zip(on_device(before), on_device(before), strict=True)]
    adam_step(*in_company, **HYPER, **options, rounding_seeds=[1, 2**63 + 9])
    assert torch.equal(in_company[0][1].cpu(), first[0])

    request.getfixturevalue("without_kernels")
    # torch fuses no multiply-add, which may tip a rare element.
    assert (first != stochastic_step(before, 2**63 + 9, **options)).float().mean() < 1e-3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: g.half(), r"grads\[1\] is torch.float16, but must be torch.float32"),
        (lambda g: g.to("meta"), r"grads\[1\] is on meta"),
        (lambda g: g[:3], r"grads\[1\] has 12 elements, but its parameter 16"),
        (lambda g: g.t(), r"grads\[1\] has strides \(1, 4\)"),
        (lambda g: g[:1].expand(4, 4), r"grads\[1\] has strides \(0, 1\)"),
        (lambda g: g.repeat(1, 2)[:, ::2], r"grads\[1\] has strides \(8, 2\)"),
        (lambda g: g.cpu().to_sparse(), r"grads\[1\] is (torch.sparse_coo|on cpu)"),
        (lambda g: (g.untyped_storage().resize_(0), g)[1], r"grads\[1\] has no memory"),
        (lambda g: None, r"grads\[1\] must be a tensor"),
    ],
)
def test_a_bad_tensor_is_named_before_anything_is_written(spoil, message):
    lists = [[torch.ones(4, 4, device=DEVICE) for _ in range(2)] for _ in range(4)]
    lists[1][1] = spoil(lists[1][1])
    with pytest.raises((TypeError, ValueError), match=message):
        adam_step(*lists, **HYPER)
    assert all((tensor == 1).all() for role in (0, 2, 3) for tensor in lists[role])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 0}, "step counts from 1"),
        ({"betas": (0.9, 1.0)}, "betas must be"),
        ({"rounding_seeds": [1]}, "rounding_seeds is for bf16"),
        ({"grads": []}, "1 params, 0 grads"),
        ({"params": [torch.ones(4).double()]}, r"params\[0\] is torch.float64"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    names = ("params", "grads", "exp_avgs", "exp_avg_sqs")
    lists = dict(zip(names, on_device(state(4)), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        adam_step(**{**lists, **HYPER, **changes})


def test_autograd_notices_a_weight_that_changed():
    tensors = on_device(state(4))
    loss = tensors[0][0].requires_grad_().square().sum()
    adam_step(*tensors, **HYPER)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_an_infinite_weight_stays_as_in_torch(running, decoupled, weight_decay):
    ours = on_device(state(3))
    ours[0][0][1] = -math.inf
    with running("adam"):
        adam_step(*ours, **HYPER, weight_decay=weight_decay * decoupled, decoupled=decoupled)
    assert ours[0][0].cpu().isfinite().tolist() == [True, False, True]
    assert ours[0][0][1] == -math.inf


@pytest.mark.parametrize(
    "windows", [[(0, 10**5)] * 3, [(0, 60000), (70000, 10**5), (50000, 80000), (1, 9)]], ids=str
)
def test_parameters_that_share_memory_are_updated_in_their_order(running, windows):
    def run(calls):
        shared = randn(10**5).to(DEVICE)
        rows = [
            [shared[start:end], *(t.to(DEVICE) for t in state(end - start, seed=seed)[1:])]
            for seed, (start, end) in enumerate(windows)
        ]
        for call in calls(rows):
            adam_step(*zip(*call, strict=True), **HYPER, weight_decay=5.0)
        return shared

    with running("adam"):
        together = run(lambda rows: [rows])
    torch.testing.assert_close(together, run(lambda rows: [[row] for row in rows]))


def test_a_shared_gradient_costs_no_second_launch():
    lists = [[tensor, tensor.clone()] for [tensor] in on_device(state(8))]
    lists[1][1] = lists[1][0]
    counts = launch_counts()
    adam_step(*lists, **HYPER)
    assert launch_counts() - counts == {"adam_fp32": 1}


def test_a_gradient_that_straddles_its_own_parameter_is_refused():
    buffer, (_, _, m, v) = torch.ones(9, device=DEVICE), on_device(state(8))
    with pytest.raises(ValueError, match="parameter 0 partly overlap"):
        adam_step([buffer[:8]], [buffer[1:]], m, v, **HYPER)


@pytest.mark.parametrize("role", range(4))
def test_a_view_with_the_negative_bit_counts_as_negated(running, role):
    before = state(40)
    after = on_device(before)
    adam_step(*after, **HYPER)  # leaves a plan for these addresses
    for [tensor], values in zip(after, before, strict=True):
        tensor.copy_(values)
    after[role] = [torch._neg_view(after[role][0].neg_())]
    with running("adam"):
        adam_step(*after, **HYPER)
    for at, exact in zip((0, 2, 3), reference(before, **HYPER), strict=True):
        assert_rounded(after[at][0].resolve_neg(), exact)


def test_a_kept_plan_notices_what_changed_at_the_same_address():
    lists = [[torch.ones(4, 4, device=DEVICE) for _ in range(2)] for _ in range(4)]
    adam_step(*lists, **HYPER)
    grad = lists[1][1]
    for spoiled in (grad[:3], grad.t(), grad.view(torch.int32)):
        lists[1][1] = spoiled
        with pytest.raises((TypeError, ValueError), match=r"grads\[1\]"):
            adam_step(*lists, **HYPER)
        lists[1][1] = grad
        adam_step(*lists, **HYPER)

    lists[1][1] = -grad
    before = [column[1].cpu().clone() for column in lists]
    adam_step(*lists, **HYPER)
    assert_rounded(lists[2][1], reference(before, **HYPER)[1])


@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    size, tail = 2**31 + 1003, state(2000, torch.bfloat16)
    tensors = [torch.ones(size, dtype=torch.bfloat16, device=DEVICE) for _ in tail]
    for tensor, values in zip(tensors, tail, strict=True):
        tensor[-2000:] = values
    with launching("adam_bf16"):
        adam_step(*([tensor] for tensor in tensors), **{**HYPER, "lr": 1.0})
    assert_rounded(tensors[0][-2000:], reference(tail, **{**HYPER, "lr": 1.0})[0])
    exact = reference([torch.ones(1)] * 4, **{**HYPER, "lr": 1.0})[0]
    assert_rounded(torch.stack(tensors[0][:-2000].aminmax()), exact.repeat(2))


@seeded
@given(shape=shapes, decoupled=st.booleans())
def test_a_partition_matches_float64(running, shape, decoupled):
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
