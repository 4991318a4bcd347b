"""What torch sees of the ops: schemas, fake kernels, tracing, compiling and profiling."""

import copy
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from ds_xpu import ops, optim
from tests.rigs.ops import DEVICE, launching, randn, random_codes

HYPER = {"lr": 0.1, "betas": (0.9, 0.99)}
ADAM = {**HYPER, "eps": 1e-8, "step": 2}


def values(seed, count=1, shape=(8, 32)):
    return [randn(*shape, seed=seed + at).abs().to(DEVICE) for at in range(count)]


def codes_and(seed, count=1, dtype=torch.float32):
    codes = random_codes(8, 32).roll(seed).to(DEVICE)
    return [codes, *(each.to(dtype) for each in values(seed, count, (8, 1)))]


def fp_rows(seed):
    return [ops.fp_quantize(*values(seed), group_size=32)]


def adam(p, g, m, v):
    ops.adam_step([p], [g], [m], [v], **ADAM)


def lion(p, g, m):
    ops.lion_step([p], [g], [m], **HYPER)


# By op: a call of it, and its tensors for a seed.
CALLS = {
    "quantize": (lambda x: ops.quantize(x, groups=8, bits=4), values),
    "swizzle_quant": (
        lambda x: ops.swizzle_quant(x, groups=8, nodes=2, devices_per_node=2),
        values,
    ),
    "dequantize": (lambda codes, params: ops.dequantize(codes, params, groups=8), codes_and),
    "dequantize_unsigned": (
        lambda codes, scales, minimums: ops.dequantize_unsigned(codes, scales, minimums),
        partial(codes_and, count=2, dtype=torch.float16),
    ),
    "quantized_reduction": (
        lambda c, p: ops.quantized_reduction(c, p, in_groups=8, out_groups=4, pieces=2),
        codes_and,
    ),
    "fp_quantize": (lambda x: ops.fp_quantize(x, group_size=32), values),
    "fp_dequantize": (lambda rows: ops.fp_dequantize(rows, group_size=32), fp_rows),
    "lamb_step": (lambda p, g, m, v: ops.lamb_step(p, g, m, v, **ADAM), partial(values, count=4)),
    "adam_step": (adam, partial(values, count=4)),
    "lion_step": (lion, partial(values, count=3)),
}
ON_LISTS = ("adam_step", "lion_step")
every_op = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_does_the_same(substitute, name, seed=50):
    call, tensors = CALLS[name]
    theirs, ours = tensors(seed), tensors(seed)
    with launching(""):
        result = substitute(*theirs)
    assert_close((result, theirs), (call(*ours), ours), rtol=0, atol=0)


@every_op
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_traced_graph_replays_on_new_input(name, mode):
    call, tensors = CALLS[name]
    assert_does_the_same(make_fx(call, tracing_mode=mode)(*tensors(0)), name)


@every_op
def test_opcheck(name):
    call, tensors = CALLS[name]
    traced = torch.fx.Interpreter(make_fx(call)(*tensors(0)), garbage_collect_values=False)
    traced.run(*tensors(0))
    op = getattr(torch.ops.ds_xpu, name).default
    [node] = traced.graph.find_nodes(op="call_function", target=op)
    arguments = torch.fx.map_arg(node.args, traced.env.get)
    arguments = [list(each) if isinstance(each, list) else each for each in arguments]
    assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles(name, dynamic):
    options = {"fullgraph": name not in ON_LISTS, "dynamic": dynamic, "backend": "aot_eager"}
    assert_does_the_same(torch.compile(CALLS[name][0], **options), name)


@every_op
def test_fake_tensors_get_the_real_shapes_and_launch_nothing(name):
    call, tensors = CALLS[name]
    mode = FakeTensorMode()
    fakes = list(map(mode.from_tensor, tensors(0)))
    with pytest.raises(AssertionError, match=r"only \[\] ran"), launching(""), mode:
        result = call(*fakes)
    describe = partial(
        torch.utils._pytree.tree_map_only, torch.Tensor, lambda t: [t.shape, t.dtype]
    )
    assert describe(result) == describe(call(*tensors(0)))


def test_the_profiler_names_every_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for call, tensors in CALLS.values():
            call(*tensors(0))
    assert {f"ds_xpu::{name}" for name in CALLS} <= {event.name for event in profile.events()}


@pytest.mark.parametrize("name", CALLS)
def test_an_input_with_the_negative_bit_is_read_as_negated(name):
    call, tensors = CALLS[name]
    at = min(1, len(tensors(0)) - 1)

    def with_lazy_input(*inputs):
        return call(*inputs[:at], torch._neg_view(-inputs[at]), *inputs[at + 1 :])

    assert_does_the_same(with_lazy_input, name)


def test_results_need_no_gradient_and_a_replay_is_checked_too():
    [x] = values(0)
    assert not ops.quantize(x.requires_grad_(), groups=8)[1].requires_grad
    with pytest.raises(ValueError, match="do not split"):
        torch.ops.ds_xpu.quantize(x, 7, 8, True)


def test_compiled_lamb_keeps_its_scratch_over_many_sizes():
    def steps(rows):
        return [ops.lamb_step(*row, **ADAM) for row in rows]

    ours, theirs = ([values(0, 4, [size]) for size in (9, 48, 100_000)] for _ in range(2))
    compiled = torch.compile(steps, backend="aot_eager")
    for _ in range(10):
        assert_close((compiled(theirs), theirs), (steps(ours), ours), rtol=0, atol=0)


def fused_adam(params):
    from deepspeed.ops.adam import FusedAdam

    from ds_xpu.op_builder.fused_adam import multi_tensor_adam

    # Built by hand, as this process may have DeepSpeed's own accelerator.
    optimizer = FusedAdam.__new__(FusedAdam)
    defaults = {**ADAM, "bias_correction": True, "weight_decay": 0.1}
    torch.optim.Optimizer.__init__(optimizer, params, defaults)
    vars(optimizer).update(
        adam_w_mode=1, _dummy_overflow_buf=None, multi_tensor_adam=multi_tensor_adam
    )
    return optimizer


@pytest.mark.parametrize("make", [optim.AdamW, optim.AdamW8bit, fused_adam])
def test_a_compiled_optimizer_step_is_the_eager_one(make):
    def train(wrap):
        params = [value.bfloat16().requires_grad_() for value in values(0, 3)]
        optimizer = make(params)
        step = wrap(lambda: optimizer.step())
        for seed in range(4):
            for param, grad in zip(params, values(seed + 9, 3), strict=True):
                param.grad = grad.bfloat16()
            optimizer.param_groups[0]["lr"] = 0.1 / (seed + 1)
            with launching("adam"):
                step()
        return params, copy.deepcopy(optimizer.state_dict()["state"])

    compiled = train(partial(torch.compile, backend="aot_eager"))
    assert_close(compiled, train(lambda step: step), rtol=0, atol=0)


@pytest.mark.slow
def test_inductor_compiles_around_the_ops():
    def round_trip(x, p, m, v):
        restored = ops.dequantize(*ops.quantize(x.t(), groups=8), groups=8, dtype=torch.float32)
        return ops.lamb_step(p, restored.view(8, 32), m, v, **ADAM)

    ours, theirs = values(0, 4), values(0, 4)
    result = torch.compile(round_trip, fullgraph=True)(*theirs)
    assert_close((result, theirs), (round_trip(*ours), ours))
