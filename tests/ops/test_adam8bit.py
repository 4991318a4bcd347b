import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.ops.optimizers import adam8bit, block_moments
from ds_xpu.ops.optimizers.adam import adam_factors
from ds_xpu.ops.optimizers.rows import Rows
from tests.ops.test_adam import HYPER, reference
from tests.rigs.ops import DEVICE, Guarded, launching, randn, seeded
from tests.rigs.partitions import BF16, FP32, Example, assert_stored, shapes

SIZES = st.sampled_from([0, 1, 7, 127, 128, 129, 2048, 2049, 16384, 20001])


def encoded(m, v):
    coded = block_moments.zeros(m)
    block_moments.encode(m, v, *coded)
    return coded


def some_moments(size, seed=0, decades=1):
    """Codes and scales, and exactly what they stand for."""
    m, v, sizes = randn(3, size, seed=seed)
    sizes = 10 ** (decades * sizes.clamp(-2, 2))
    coded = encoded(0.2 * m * sizes, (v.abs() + 0.1) * sizes**2)
    return coded, block_moments.decode(*coded, size)


def step(params, grads, codes, scales, number=3, **changes):
    lists = (params, grads, codes, scales)
    factors = adam_factors(**{**HYPER, "step": number, "weight_decay": 0.0, **changes})
    adam8bit.update(Rows(adam8bit.COLUMNS, lists), lists, factors, list(range(len(params))))


def assert_stepped(param, coded, before, **options):
    """The weights take the exact update, and each moment one of its two nearest codes."""
    exact_p, exact_m, exact_v = reference(before, **HYPER, **options)
    # The GPU layout takes the hardware's rough root, which has 12 bits on a CPU with AVX2.
    assert_stored(param, exact_p, slack=2**-10 * (exact_p - before[0]).abs())
    m, v = block_moments.decode(*(each.cpu() for each in coded), len(exact_p))
    scales = coded[1].cpu().repeat_interleave(128)[: len(exact_p)]
    v_step, m_step = 2.0 ** ((scales >> 8 & 0xFF) - 23), 2.0 ** ((scales & 0xFF) - 127)
    assert (v_step <= 2**-2).all() and (m_step <= 2**-4).all()
    assert ((v - exact_v).abs() <= (v_step + 1e-6) * exact_v).all()
    assert ((m - exact_m).abs() <= 1.42 * m_step * v.sqrt()).all()


@seeded
@given(
    dtype=st.sampled_from([FP32, BF16]),
    shapes=st.lists(
        st.tuples(SIZES, st.sampled_from([0, 0, 1]), st.sampled_from([0, 3])), max_size=3
    ),
)
def test_matches_float64(running, dtype, shapes):
    guarded, rows, befores = Guarded(), [], []
    for seed, (size, *offsets) in enumerate([*shapes, (33, 0, 0)]):
        tensors = list(randn(2, size, seed=seed + 9, dtype=dtype))
        coded, moments = some_moments(size, seed)
        rows.append([*map(guarded, tensors, offsets), *map(guarded, coded)])
        befores.append([*tensors, *moments])
    with running("adam8bit"):
        step(*zip(*rows, strict=True), weight_decay=0.1)
    for (param, _, *coded), before in zip(rows, befores, strict=True):
        assert_stepped(param, coded, before, weight_decay=0.1)
    assert guarded.intact()


def test_the_kernel_and_torchs_ops_write_the_same_codes(request):
    def run():
        coded, _ = some_moments(50001, decades=4)
        tensors = [each.to(DEVICE) for each in (*randn(2, 50001, seed=5, dtype=BF16), *coded)]
        step(*([tensor] for tensor in tensors))
        return tensors

    with launching("adam8bit_bf16"):
        ours = run()
    request.getfixturevalue("without_kernels")
    for actual, wanted in zip(ours, run(), strict=True):
        assert (actual != wanted).float().mean() < 3e-3


@pytest.mark.parametrize("decades", [0, 1, 4, 8])
def test_decoded_moments_encode_to_the_same_values(decades):
    coded = [each.to(DEVICE) for each in some_moments(40000, decades=decades)[0]]
    param, grad = (randn(2, 40000) * (randn(40000, seed=1) > 0) * 10.0**-decades).to(DEVICE)
    with launching("adam8bit"):
        step([param], [grad], *([each] for each in coded))
    once = block_moments.decode(*(each.cpu() for each in coded), 40000)
    assert all(map(torch.equal, once, block_moments.decode(*encoded(*once), 40000)))


def run_steps(grads, **changes):
    param = torch.zeros_like(grads[0], device=DEVICE)
    coded = block_moments.zeros(param)
    for number, grad in enumerate(grads, 1):
        step([param], [grad.to(DEVICE)], *([each] for each in coded), number, **changes)
    return param.cpu(), *block_moments.decode(*(each.cpu() for each in coded), len(param))


@pytest.mark.parametrize("outlier", [1e4, 1e15, 1e30, torch.inf, torch.nan])
def test_an_outlier_leaves_its_block_learning(running, outlier):
    grad = torch.full([4096], 1e-5)
    grad[::128] = outlier
    with running("adam8bit"):
        param, m, v = run_steps([grad] * 20)
    others = grad == 1e-5
    assert param[others].mean() == pytest.approx(-20 * HYPER["lr"], rel=0.15)
    assert (v[others] > 0).all() and m.isfinite().all()


def test_a_live_first_moment_never_has_a_second_of_zero(running):
    grad = 10.0 ** -torch.arange(0, 32, 0.25)  # the squares of the last underflow
    grad[5] = 0
    with running("adam8bit"):
        _, m, v = run_steps([grad] * 3)
    assert (v[grad != 0] > 0).all()
    assert m[5] == v[5] == 0


def test_a_rare_tokens_moments_keep_decaying_beside_a_common_ones():
    common = torch.arange(2**14) % 2 == 0
    with launching("adam8bit"):
        _, m, v = run_steps([torch.ones(2**14), *[common * 30.0] * 700])
    assert v[~common].mean() == pytest.approx(1e-3 * 0.999**700, rel=0.02)
    assert v[common].mean() == pytest.approx(900 * (1 - 0.999**700), rel=0.02)
    assert not m[~common].any()


def test_codes_of_another_size_are_refused():
    param = torch.ones(129, device=DEVICE)
    with pytest.raises(ValueError, match=r"moment_codes\[0\] has shape \(1, 128\)"):
        step([param], [param.clone()], *([each] for each in block_moments.zeros(param[:128])))


@seeded
@given(shape=shapes)
def test_a_partition_matches_float64(running, shape):
    example = Example(**shape)
    coded, moments = some_moments(example.size, seed=1)
    coded = list(map(example.guarded, coded))
    factors = adam_factors(**HYPER, weight_decay=0.1)
    with running("partition_adam8bit"):
        adam8bit.update_partition(example.partition, *coded, factors, seed=3)
    before = [example.master, example.gradient, *moments]
    assert_stepped(example.partition.master, coded, before, weight_decay=0.1)
    example.assert_weight_is_the_master()
