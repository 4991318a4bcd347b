"""ds_xpu.optim.AdamW8bit on CPU tensors, where the kernel runs on Intel's OpenCL CPU device."""

import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.optim import AdamW, AdamW8bit
from ds_xpu.runtime.kernels import launch_counts
from tests.optim.test_adamw import BF16, assert_identical, parameters, saved_and_loaded, train

FIXTURE = Path(__file__).parent / "adamw8bit-format-1.pt"
FP32 = torch.float32


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_follows_torchs_adamw(maximize, layout):
    def change(optimizer_class):
        [start] = parameters(FP32, shape=(9, 8, 7, 6))
        weight = start.detach().clone(memory_format=layout)
        train(optimizer_class([weight], lr=0.01, maximize=maximize), range(50))
        return weight - start

    before = launch_counts()
    ours, exact = change(AdamW8bit), change(torch.optim.AdamW)
    assert (ours - exact).norm() < 0.05 * exact.norm()
    assert launch_counts() - before == {"adam8bit_fp32": 50}


def test_state_costs_two_bytes_a_parameter_and_a_little():
    optimizer = AdamW8bit(parameters(BF16, shape=(256, 256)))
    [weight] = train(optimizer, [0])
    tensors = filter(torch.is_tensor, optimizer.state[weight].values())
    assert sum(tensor.nbytes for tensor in tensors) / weight.numel() < 2.04


@pytest.mark.parametrize("save", [AdamW8bit.state_dict, AdamW8bit.adamw_state_dict])
def test_a_resumed_run_is_bit_exact(save):
    def frozen(step, index):
        return index == 2 and step < 6

    unbroken = AdamW8bit(parameters(BF16, FP32, BF16), lr=3e-3, seed=41)
    params, state = saved_and_loaded((train(unbroken, range(4), frozen), save(unbroken)))
    resumed = AdamW8bit(params)
    resumed.load_state_dict(state)
    assert_identical(train(resumed, range(4, 9), frozen), train(unbroken, range(4, 9), frozen))
    assert_identical(resumed.state_dict()["state"], unbroken.state_dict()["state"])


@pytest.mark.parametrize("other", [torch.optim.AdamW, AdamW])
def test_state_converts_both_ways(other):
    first = other(parameters(FP32), lr=0.01, betas=(0.8, 0.9))
    params, state = saved_and_loaded((train(first, range(9)), first.state_dict()))
    ours = AdamW8bit(params)
    ours.load_state_dict(state)
    back = other(copy.deepcopy(params))
    back.load_state_dict(saved_and_loaded(ours.adamw_state_dict()))
    expected = train(first, [9])
    for optimizer in (ours, back):
        assert_close(train(optimizer, [9]), expected, rtol=0, atol=3e-4)


def test_moments_are_values_and_can_be_set():
    optimizer = AdamW8bit(parameters(FP32))
    [weight] = train(optimizer, [0])
    exp_avg, exp_avg_sq = optimizer.moments(weight)
    assert_close(exp_avg, 0.1 * weight.grad, rtol=0.06, atol=0)
    assert_close(exp_avg_sq, 0.001 * weight.grad**2, rtol=0.13, atol=0)
    optimizer.set_moments(weight, -2 * exp_avg, 4 * exp_avg_sq)
    assert_identical(optimizer.moments(weight), (-2 * exp_avg, 4 * exp_avg_sq))
    assert optimizer.state[weight]["step"] == 1


def test_values_put_straight_into_the_state_are_encoded_at_the_next_step():
    optimizer = AdamW8bit(parameters(FP32))
    [weight] = train(optimizer, range(2))
    optimizer.state[weight].update(exp_avg=torch.zeros(5, 67), exp_avg_sq=torch.ones(5, 67) * 1e6)
    train(optimizer, [2])
    assert "exp_avg" not in optimizer.state[weight]
    assert_close(optimizer.moments(weight)[1], torch.ones(5, 67) * 1e6, rtol=0.01, atol=0)


@pytest.mark.parametrize("optimizer_class", [AdamW, AdamW8bit])
def test_step_partition_is_a_step(optimizer_class):
    whole, cut = (optimizer_class(parameters(FP32, shape=(999,)), maximize=True) for _ in range(2))
    [master] = cut.param_groups[0]["params"]
    for step in range(3):
        [weight] = train(whole, [step])
        pieces = (4 * weight.grad).split(100)
        cut.step_partition(cut.param_groups[0], Partition(master, pieces, 0.25, None))
    assert_close(master, weight, rtol=0, atol=1e-5)
    assert cut.state[master]["step"] == 3


def test_format_1_opens_as_it_was_saved():
    """The file holds a run after four steps, with its moments' values. Never write it again."""
    saved = torch.load(FIXTURE, weights_only=True)
    optimizer = AdamW8bit(saved["params"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_identical([optimizer.moments(param) for param in saved["params"]], saved["moments"])
    assert_close(train(optimizer, [4]), saved["next_params"])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: state.update(moment_format=2), "format 2"),
        (lambda state: state.update(moment_codes=state["moment_codes"].float()), "cast"),
        (lambda state: state.update(moment_scales=state["moment_scales"][1:]), "another model"),
    ],
)
def test_state_that_cannot_be_read_is_refused_and_ours_is_kept(spoil, cause):
    optimizer = AdamW8bit(parameters(BF16))
    train(optimizer, [0])
    before, spoiled = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    spoil(spoiled["state"][0])
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(spoiled)
    assert_identical(optimizer.state_dict(), before)
    with pytest.raises(ValueError, match="adamw_state_dict"):
        AdamW(parameters(BF16)).load_state_dict(before)
