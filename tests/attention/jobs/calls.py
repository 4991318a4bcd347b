"""`scaled_dot_product_attention` on the simulated XPU, with every size counted as large."""

import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import deepspeed  # noqa: F401
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ds_xpu.attention import flash, masks, routing, tiles
from ds_xpu.runtime.kernels import launch_counts
from tests.attention import truth
from tests.rigs.simulated_xpu.attention import has_flash
from tests.rigs.worker import run_scenarios

LEAST_SCORES, routing.LEAST_SCORES = routing.LEAST_SCORES, 0


@contextmanager
def routes():
    """Afterwards the set holds "tiles" if our kernel ran, and "flash" if we called that one."""
    taken, before = set(), launch_counts()
    with patch.object(flash, "forward", wraps=flash.forward) as spy:
        yield taken
    taken |= {"tiles" for name in launch_counts() - before if name.startswith("softmax")}
    taken |= {"flash"} if spy.called else set()


def inputs(tokens=24, dtype=torch.float32, pattern="packed", channels=32):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 4, tokens, channels).to(dtype).requires_grad_() for _ in range(3)]
    mask = truth.seen(pattern, (2, 1), tokens, tokens).contiguous()
    return truth.moved([*tensors, mask], "xpu")


def drawn_calls():
    @settings(max_examples=250, deadline=None, derandomize=True, database=None)
    @given(truth.CALLS, st.sampled_from([64, 2000, 1 << 25]), st.sampled_from([5, 512]))
    def holds(call, scores, queries):
        tensors, options = truth.make(call)
        with (
            patch.multiple(tiles, MOST_SCORES=scores, MOST_QUERIES=queries),
            patch.object(masks, "ELEMENTS_AT_ONCE", scores * 4),
        ):
            truth.check(truth.both_passes(truth.moved(tensors, "xpu"), options), tensors, options)

    with routes() as taken:
        holds()
    assert taken == {"tiles", "flash"} if has_flash() else taken == {"tiles"}


def torchs_own_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    (op,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples:
        options = sample.kwargs | {"dropout_p": 0.0}
        mask = options.pop("attn_mask", None)
        tensors = [sample.input, *sample.args, *([] if mask is None else [mask])]
        with routes() as taken:
            found = truth.both_passes(truth.moved(tensors, "xpu"), options)
        assert taken == {"tiles"}
        for ours, answer in zip(found, truth.exact(tensors, options), strict=True):
            assert_close(ours, answer, rtol=1e-3, atol=1e-3 * float(answer.abs().max()) + 1e-3)
    assert len(samples) > 10


def error_beside_flash():
    for dtype in (torch.bfloat16, torch.float16):
        *tensors, _ = truth.moved(inputs(600, dtype, channels=64), "cpu")
        causal = {"is_causal": True}
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), routes() as taken:
            ours = truth.both_passes(truth.moved(tensors, "xpu"), causal)
        assert taken == {"tiles"}
        found = ours, truth.both_passes(tensors, causal), truth.exact(tensors, causal)
        for tiled, by_flash, answer in zip(*found, strict=True):
            assert (tiled - answer).norm() <= 2 * (by_flash - answer).norm()


def each_call_takes_its_route():
    plain = "flash" if has_flash() else "tiles"
    wanted = dict.fromkeys(["right", "left", "both ways", "packed"], plain)
    for pattern, route in (wanted | {"window": "tiles", "holes": "tiles"}).items():
        with routes() as taken:
            sdpa(*inputs(dtype=torch.bfloat16, pattern=pattern))
        assert taken == {route}, pattern
    with routes() as taken:
        sdpa(*inputs(dtype=torch.bfloat16)[:3])
    assert taken == (set() if has_flash() else {"tiles"})
    with routes() as taken, patch.object(routing, "LEAST_SCORES", LEAST_SCORES):
        sdpa(*inputs())
    assert not taken


def a_mask_is_examined_once_until_it_changes():
    *tensors, mask = inputs()
    with patch.object(masks, "summarize", wraps=masks.summarize) as spy:
        outputs = [sdpa(*tensors, mask[:, :, :, :24]) for _ in range(3)]
        assert spy.call_count == 1
        before = torch.autograd.grad(outputs[0].sum(), tensors)
        mask.fill_(True)
        assert_close(sdpa(*tensors, mask), sdpa(*tensors))
    outputs[1] += 1  # torch's math lets a script change the mask and the result
    assert_close(torch.autograd.grad(outputs[1].sum(), tensors), before)


def memory_grows_with_the_tokens():
    peaks = []
    for tokens in (512, 2048):
        *tensors, _ = inputs(tokens, channels=8)
        torch.xpu.reset_peak_memory_stats()
        before = torch.xpu.memory_allocated()
        with patch.object(tiles, "MOST_SCORES", 1 << 18):
            sdpa(*tensors, is_causal=True).sum().backward()
        peaks.append(torch.xpu.max_memory_allocated() - before)
    assert peaks[1] < 4.5 * peaks[0]


def dropout():
    query, key, _, _ = inputs(64)
    identity = torch.eye(64, device="xpu").expand(2, 4, -1, -1).requires_grad_()
    whole = sdpa(query, key, identity)

    def dropped(seed):
        torch.manual_seed(seed)
        return sdpa(query, key, identity, dropout_p=0.25)

    kept = dropped(0) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.01)
    for dim in range(4):  # neighbours agree no more often than by chance
        agreement = (kept == kept.roll(1, dim)).float().mean().item()
        assert agreement == pytest.approx(0.75**2 + 0.25**2, abs=0.015)
    assert not torch.equal(kept, dropped(1) != 0)
    with patch.multiple(tiles, MOST_SCORES=1000, MOST_QUERIES=7):
        ours = dropped(0)
    assert_close(ours, whole * kept / 0.75)
    grads = partial(torch.autograd.grad, inputs=(query, key), retain_graph=True)
    expected = grads((whole * kept / 0.75).square().sum())
    assert_close(grads(ours.square().sum()), expected)
    assert_close(grads(ours.square().sum(), create_graph=True), expected)


def checkpoints():
    found = []
    for reentrant in (None, False, True):
        tensors = inputs()
        attention = partial(sdpa, dropout_p=0.5)
        if reentrant is not None:
            attention = partial(checkpoint, attention, use_reentrant=reentrant)
        attention(*tensors).square().sum().backward()
        found.append([each.grad for each in tensors[:3]])
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def autocast():
    tensors = inputs(pattern="window")
    with torch.autocast("xpu", torch.bfloat16), routes() as taken:
        found = truth.both_passes(tensors, {})
        assert sdpa(*tensors).dtype == torch.bfloat16
    assert taken == {"tiles"}
    truth.check(found, truth.moved(tensors, "cpu", torch.bfloat16), {})


def compiled():
    attention = torch.compile(lambda *each: sdpa(*each) * 1, backend="aot_eager", fullgraph=True)
    for tokens, pattern in ((24, "packed"), (40, "holes"), (32, "right")):
        tensors = inputs(tokens, torch.bfloat16, pattern)
        with routes() as taken:
            truth.check(truth.both_passes(tensors, {}, attention), tensors, {})
        assert len(taken) == 1


def what_only_torch_serves():
    def results(query, key, value, mask):
        def loss(query):
            return sdpa(query, key, value, mask).square().sum()

        (grad,) = torch.autograd.grad(loss(query), query, create_graph=True)
        found = [
            *torch.autograd.grad(grad.square().sum(), (query, key)),
            torch.func.grad(loss)(query),
        ]
        found.append(
            torch.autograd.grad(loss(query), query, grad.new_ones(2), is_grads_batched=True)[0]
        )
        with torch.autograd.forward_ad.dual_level():
            dual = loss(torch.autograd.forward_ad.make_dual(query, value))
            found.append(torch.autograd.forward_ad.unpack_dual(dual).tangent)
        with torch.inference_mode():
            found.append(sdpa(query, key, value, mask.clone()))
        return [each.detach().cpu() for each in found]

    ours = results(*inputs())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(ours, results(*truth.moved(inputs(), "cpu")), rtol=1e-3, atol=1e-3)
    query, key, value, mask = inputs()
    for wrong in ((query, key[..., 1:], value), (query, key, value, mask[..., 1:])):
        with pytest.raises(RuntimeError, match="size"):
            sdpa(*wrong)


def under_a_dispatch_mode():
    from torch.utils.flop_counter import FlopCounterMode

    tensors = inputs()
    with routes() as taken, FlopCounterMode(display=False):
        found = truth.both_passes(tensors, {})
    truth.check(found, tensors, {})
    assert len(taken) == 1


def transformers_packing():
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    documents = [torch.randint(50, (1, length), device="xpu") for length in (9, 1, 14)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    flat = collate([{"input_ids": each[0].tolist()} for each in documents])
    flat = {name: each.to("xpu") if torch.is_tensor(each) else each for name, each in flat.items()}
    for kind, more in (("llama", {}), ("mistral", {"sliding_window": 4}), ("qwen3", {})):
        config = transformers.AutoConfig.for_model(kind, **sizes | more)
        model = transformers.AutoModelForCausalLM.from_config(config).to("xpu")
        alone = [model(each).logits for each in documents]
        model.set_attn_implementation("ds_xpu")
        by_positions = {name: flat[name] for name in ("input_ids", "position_ids")}
        for batch in (flat, by_positions, by_positions | {"use_cache": False}):
            with routes() as taken, patch.object(masks, "as_boolean", None):
                assert_close(model(**batch).logits, torch.cat(alone, 1))
            assert taken == {"tiles"}
        padded = torch.cat([torch.nn.functional.pad(documents[0], (5, 0)), documents[2]])
        mask = torch.arange(14, device="xpu") >= torch.tensor([[5], [0]], device="xpu")
        assert_close(model(padded, attention_mask=mask).logits[:1, 5:], alone[0])
        generate = partial(model.generate, padded, attention_mask=mask, max_new_tokens=3)
        ours = generate()
        model.set_attn_implementation("sdpa")
        assert torch.equal(ours, generate())


run_scenarios({name: globals()[name] for name in sys.argv[1:]})
