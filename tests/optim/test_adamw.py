"""ds_xpu.optim.AdamW on CPU tensors, where the kernel runs on Intel's OpenCL CPU device."""

import copy
import io
import weakref
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from ds_xpu.optim import AdamW
from ds_xpu.runtime.kernels import launch_counts

BF16 = torch.bfloat16
FIXTURE = Path(__file__).parent / "adamw-0.1.0.pt"


def parameters(*dtypes, shape=(5, 67)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for dtype in dtypes]


def ones(dtype, size=4096):
    return torch.ones(size, dtype=dtype, requires_grad=True)


def train(optimizer, steps, frozen=lambda step, index: False, scheduler=None):
    """Gradients depend on the step and the parameter's place alone, and are exact in bf16."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        for index, param in enumerate(params):
            generator = torch.Generator().manual_seed(step * 100 + index)
            grad = torch.randn(param.shape, generator=generator).to(BF16).to(param.dtype)
            param.grad = None if frozen(step, index) else grad
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("maximize", [False, True])
def test_fp32_follows_torch_through_groups_a_schedule_and_freezing(maximize):
    def run(optimizer_class):
        first, second, third, late = parameters(*[torch.float32] * 4)
        groups = [{"params": [first, second]}, {"params": [third], "weight_decay": 0.3, "eps": 0.1}]
        optimizer = optimizer_class(groups, maximize=maximize, foreach=False)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=13)
        train(optimizer, range(12), lambda step, index: step // 3 % 3 == index, cycle)
        optimizer.add_param_group({"params": [late], "lr": torch.tensor(0.05)})
        return train(optimizer, range(12, 16)), optimizer.state_dict()["state"]

    before = launch_counts()
    assert_close(run(AdamW), run(torch.optim.AdamW))
    assert set(launch_counts() - before) == {"adam_fp32"}


def test_a_mixed_model_takes_one_launch_for_each_dtype():
    optimizer = AdamW(parameters(BF16, torch.float32, BF16, torch.float32))
    before = launch_counts()
    train(optimizer, [0])
    assert launch_counts() - before == {"adam_fp32": 1, "adam_bf16_stochastic": 1}


def test_small_updates_reach_bf16_weights():
    def after_200_steps(optimizer_class, dtype):
        weight = ones(dtype)
        weight.grad = torch.ones_like(weight)
        optimizer = optimizer_class([weight], lr=5e-5)
        for _ in range(200):
            optimizer.step()
        return 1 - weight.double().mean().item()

    assert after_200_steps(torch.optim.AdamW, BF16) == 0
    exact = after_200_steps(torch.optim.AdamW, torch.float32)
    assert after_200_steps(AdamW, BF16) == pytest.approx(exact, rel=0.03)


def test_the_second_moment_keeps_rising_and_falling_in_bf16():
    def second_moments(optimizer_class):
        weight = ones(BF16, 1024)
        optimizer = optimizer_class([weight])
        for gradient in (1.0, 0.0):
            weight.grad = torch.full_like(weight, gradient)
            for _ in range(1000):
                optimizer.step()
            yield optimizer.state[weight]["exp_avg_sq"].double().mean().item()

    kept = 0.999**1000
    assert list(second_moments(AdamW)) == pytest.approx([1 - kept, (1 - kept) * kept], rel=0.02)
    risen, fallen = second_moments(torch.optim.AdamW)
    assert risen == fallen < 0.8 * (1 - kept)


def test_a_bf16_parameter_costs_four_bytes_and_a_frozen_one_none():
    optimizer = AdamW(parameters(BF16, BF16))
    trained, _ = train(optimizer, [0], frozen=lambda _, index: index == 1)
    [state] = optimizer.state.values()
    counter = 4
    assert sum(value.nbytes for value in state.values()) == 4 * trained.numel() + counter


def test_noise_depends_on_the_seed_and_on_nothing_ambient():
    def run(seed, global_seed, frozen=lambda *_: False):
        torch.manual_seed(global_seed)
        random_state = torch.get_rng_state()
        params = train(AdamW(parameters(BF16, BF16), seed=seed), range(5), frozen)
        assert torch.equal(torch.get_rng_state(), random_state)
        return params[1]

    assert_identical(run(0, 1), run(0, 2))
    assert_identical(run(0, 1), run(0, 1, frozen=lambda _, index: index == 0))
    assert not torch.equal(run(0, 1), run(-1, 1))


def test_equal_parameters_get_different_noise():
    weights = [ones(BF16) for _ in range(3)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    AdamW([{"params": weights[:2]}, {"params": weights[2:]}]).step()
    assert len({tuple(weight.tolist()) for weight in weights}) == 3


def test_a_resumed_run_is_bit_exact():
    def frozen(step, index):
        return index == 2 and step < 6

    unbroken = AdamW(parameters(BF16, torch.float32, BF16), lr=3e-3, seed=41)
    params, state = saved_and_loaded((train(unbroken, range(4), frozen), unbroken.state_dict()))
    resumed = AdamW(params)
    resumed.load_state_dict(state)
    copied = copy.deepcopy(unbroken)

    expected = train(unbroken, range(4, 9), frozen)
    for optimizer in (resumed, copied):
        assert_identical(train(optimizer, range(4, 9), frozen), expected)
        assert_identical(optimizer.state_dict()["state"], unbroken.state_dict()["state"])


@pytest.mark.parametrize(
    ("saver", "options", "loader"),
    [
        (torch.optim.AdamW, {}, AdamW),
        (torch.optim.AdamW, {"fused": True}, AdamW),
        (AdamW, {}, torch.optim.AdamW),
    ],
)
def test_state_passes_to_and_from_torch(saver, options, loader):
    first = saver(parameters(torch.float32), lr=0.1, betas=(0.8, 0.9), **options)
    params, state = saved_and_loaded((train(first, range(4)), first.state_dict()))
    second = loader(params)
    second.load_state_dict(state)
    assert_close(train(second, range(4, 8)), train(first, range(4, 8)))


def test_an_fp32_run_of_torch_continues_in_bf16():
    first = torch.optim.AdamW(parameters(torch.float32), lr=0.1)
    [weight] = train(first, range(4))
    second = AdamW([weight.detach().to(BF16).requires_grad_()], seed=5)
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    [continued], [expected] = train(second, [4]), train(first, [4])
    assert_close(continued.float(), expected, rtol=2**-6, atol=2e-3)
    assert second.param_groups[0]["seed"] == 5


def test_the_state_saved_by_release_0_1_0_resumes_bit_exactly():
    """The file holds a run after four steps, and the gradients and result of its fifth.

    Never write it again: users' checkpoints of that release cannot be written again either.
    """
    saved = torch.load(FIXTURE, weights_only=True)
    params = saved["params"]
    optimizer = AdamW([{"params": params[:2]}, {"params": params[2:]}])
    optimizer.load_state_dict(saved["optimizer"])
    for param, grad in zip(params, saved["next_grads"], strict=True):
        param.grad = grad
    optimizer.step()

    for param, expected in zip(params, saved["next_params"], strict=True):
        # A CPU may fuse a multiply and an add, which shows in fp32's last bit.
        (assert_identical if param.dtype == BF16 else assert_close)(param, expected)
    assert [int(optimizer.state[param]["step"]) for param in params] == [5, 5, 3]


def test_memory_layout_does_not_change_the_result():
    def run(optimizer_class):
        [weight] = parameters(torch.float32, shape=(4, 3, 2, 2))
        optimizer = optimizer_class([weight], lr=0.1)
        train(optimizer, range(2))
        # Now the gradients, and the moments so far, are laid out unlike the weight.
        weight.data = weight.data.to(memory_format=torch.channels_last)
        return train(optimizer, range(2, 4))

    assert_close(run(AdamW), run(torch.optim.AdamW))


def strided():
    return [torch.ones(3), torch.arange(24.0).view(4, 6)[:, ::2]]


def tied():
    shared = torch.linspace(-1, 1, 10**5)
    return [shared, shared.detach()]


def listed_twice():
    return [torch.linspace(-1, 1, 10**5)] * 2


def negated():
    return [torch._neg_view(torch.arange(5.0))]


def masked():
    return [torch.tensor([0, -torch.inf, 1]), torch.ones(()), torch.ones(0)]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("make", [strided, tied, listed_twice, negated, masked])
def test_odd_parameters_train_as_in_torch(make):
    def run(optimizer_class):
        groups = [{"params": [torch.ones(2)]}, {"params": make()}]
        optimizer = optimizer_class(groups, lr=0.1, weight_decay=0.5)
        return train(optimizer, range(3)), optimizer.state_dict()["state"]

    assert_close(run(AdamW), run(torch.optim.AdamW))


def negate_lazily(optimizer, params):
    params[0].grad = torch._neg_view(params[0].grad)


def transpose_gradient(optimizer, params):
    params[0].grad = params[0].grad.t()


def drop_gradient(optimizer, params):
    params[0].grad = None


def rewind_in_place(optimizer, params):
    optimizer.state[params[0]]["step"].fill_(1)


def replace_counter(optimizer, params):
    optimizer.state[params[1]]["step"] = torch.tensor(40.0)


def replace_moment(optimizer, params):
    optimizer.state[params[1]]["exp_avg"] = torch.ones(6, 6)


def forget_one(optimizer, params):
    optimizer.state[params[0]] = {}


def forget_all(optimizer, params):
    optimizer.state.clear()


def move_weights(optimizer, params):
    params[1].data = params[1].data + 1


def reorder(optimizer, params):
    optimizer.param_groups[0]["params"].reverse()


@pytest.mark.parametrize(
    "meddle",
    [
        *(negate_lazily, transpose_gradient, drop_gradient, rewind_in_place, replace_counter),
        *(replace_moment, forget_one, forget_all, move_weights, reorder),
    ],
)
def test_a_kept_plan_follows_what_changes_between_steps(meddle):
    def run(optimizer_class):
        optimizer = optimizer_class(parameters(*[torch.float32] * 2, shape=(6, 6)), lr=0.1)
        params = train(optimizer, range(3))
        meddle(optimizer, params)
        optimizer.step()
        return train(optimizer, range(3, 5)), optimizer.state_dict()["state"]

    assert_close(run(AdamW), run(torch.optim.AdamW))


def test_a_step_keeps_no_gradient_or_moment_alive():
    optimizer = AdamW(parameters(BF16, BF16))
    params = train(optimizer, [0])
    train(optimizer, [1, 2])
    held = [weakref.ref(params[0].grad), weakref.ref(optimizer.state[params[0]]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [reference() for reference in held] == [None, None]


def test_steps_count_and_noise_varies_past_2_to_the_24():
    weight = ones(BF16)
    weight.grad = torch.ones_like(weight)
    optimizer = AdamW([weight])
    optimizer.step()
    optimizer.state[weight]["step"].fill_(2**24 - 2)
    outcomes = set()
    for _ in range(5):
        weight.data.fill_(1)
        for name in ("exp_avg", "exp_avg_sq"):
            optimizer.state[weight][name].fill_(1)
        optimizer.step()
        outcomes.add(tuple(weight.tolist()))
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert (int(optimizer.state[weight]["step"]), len(outcomes)) == (2**24 + 3, 5)


def test_the_closure_runs_with_gradients_on():
    weight = ones(torch.float32, 3)

    def closure():
        loss = weight.sum()
        loss.backward()
        return loss

    assert AdamW([weight], lr=0.5, weight_decay=0).step(closure) == 3
    assert_close(weight, torch.full((3,), 0.5))


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"eps": -1},
        {"weight_decay": -1},
        {"betas": (0.9, 1)},
        {"amsgrad": True},
        {"capturable": True},
        {"differentiable": True},
        {"seed": 0.5},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    [name] = option
    with pytest.raises((ValueError, TypeError), match=name):
        AdamW(parameters(BF16), **option)
    with pytest.raises((ValueError, TypeError), match=name):
        AdamW([{"params": parameters(BF16), **option}])


@pytest.mark.parametrize("cause", ["float16", "float64", "sparse", "expanded"])
def test_a_parameter_that_cannot_be_trained_stops_the_step_before_any_change(cause):
    good = ones(torch.float32)
    bad = ones(getattr(torch, cause) if "float" in cause else torch.float32)
    if cause == "expanded":
        bad = torch.ones(1).expand(4096)
    good.grad = torch.ones_like(good)
    bad.grad = good.grad.to_sparse() if cause == "sparse" else torch.ones_like(bad)
    optimizer = AdamW([{"params": [good]}, {"params": [bad]}])
    with pytest.raises(ValueError if cause == "expanded" else TypeError, match=cause):
        optimizer.step()
    assert (good == 1).all() and not optimizer.state


@pytest.mark.parametrize(
    ("foreign", "cause"),
    [
        (lambda: torch.optim.AdamW(parameters(BF16), amsgrad=True), "amsgrad"),
        (lambda: torch.optim.SGD(parameters(BF16), momentum=0.9), "has no exp_avg"),
        (lambda: torch.optim.AdamW(parameters(BF16, shape=(67, 5))), "another model"),
    ],
)
def test_foreign_state_is_refused_and_ours_is_kept(foreign, cause):
    ours, theirs = AdamW(parameters(BF16)), foreign()
    train(ours, range(2))
    train(theirs, range(1))
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(ValueError, match=cause):
        ours.load_state_dict(theirs.state_dict())
    assert_identical(ours.state_dict(), before)
