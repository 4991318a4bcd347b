"""The FP quantizer, and round trips through it."""

import pytest
import torch

from ds_xpu import ops
from ds_xpu.runtime import kernels, queues
from tests.rigs import minifloats
from tests.rigs.minifloats import decode, every_format, from_rows, neighbours, spread_out
from tests.rigs.ops import DEVICE, FLOATS, Guarded, assert_rounded, launching

# One element, partial bytes, partial packs, rows off a word, teams within and across sub-groups,
# and more than a work-group holds.
SIZES = [1, 3, 7, 8, 24, 40, 100, 512, 1000, 2048, 8192, 8203, 20000]


@pytest.fixture(scope="module")
def gpu_layout_kernels():
    """What `kernels` would have loaded had the CPU device been a GPU."""
    if DEVICE != "cpu":
        return kernels._outcomes
    queue = queues.SyclQueue(queues.host_queue, on_host=True)
    queue.geometry = queue.geometry._replace(cpu_layout=False)
    return {torch.device("cpu"): queue}


@pytest.fixture
def gpu_layout(monkeypatch, gpu_layout_kernels):
    monkeypatch.setattr(kernels, "_outcomes", gpu_layout_kernels)


def assert_round_trip(x, format, offset=0):
    size, guarded = x.shape[1], Guarded()
    options = {"format": format, "group_size": size}
    rows = guarded(
        torch.full([len(x), -(-size * minifloats.width(format) // 8) + 4], 85).byte(), offset
    )
    assert ops.fp_quantize(guarded(x, offset), **options, out=rows) is rows
    back = ops.fp_dequantize(rows, **options, out=guarded(torch.full_like(x, torch.nan), offset))
    assert guarded.intact()

    exact, (below, above) = decode(rows, format, size), neighbours(x, format)
    magnitudes = x.double().abs()
    least = torch.minimum(magnitudes - below, above - magnitudes).abs()
    assert ((exact - x).abs() <= least + 1e-6 * above).all()
    assert torch.equal(exact.signbit(), x.signbit())
    assert_rounded(back, exact, scale=0.03 if x.dtype == torch.float16 else 0)


@every_format
@pytest.mark.parametrize("size", [128, 512])
def test_matches_deepspeeds_cuda_kernels(running, format, size):
    case, options = minifloats.golden(format, size), {"format": format, "group_size": size}
    with running("fp_quantize"):
        rows = ops.fp_quantize(case.x.to(DEVICE, torch.bfloat16), **options).cpu()
    assert torch.equal(rows[:, :-4], case.packed[:, :-4])
    # CUDA's fast maths take 1/510 one step off.
    steps = ops.fp_scales(rows).view(torch.int32) - ops.fp_scales(case.packed).view(torch.int32)
    assert steps.abs().max() <= (2 if format == "e4m7" else 0)
    with running("fp_dequantize"):
        back = ops.fp_dequantize(case.packed.to(DEVICE), **options)
    assert torch.equal(back.cpu().float(), case.back)


@every_format
def test_any_group_size_gets_the_nearest_codes(running, format):
    with running("fp_quantize"):
        for size in SIZES:
            assert_round_trip(spread_out(5, size), format, offset=size % 3)


@pytest.mark.slow
@every_format
def test_the_same_in_the_gpu_layout(gpu_layout, format):
    with launching(f"fp_quantize_bf16_fp{minifloats.width(format)}_held"):
        for size in SIZES:
            for offset in (0, 1):
                assert_round_trip(spread_out(3 + 5000 // size, size), format, offset)


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 512])
def test_the_gpu_layout_draws_the_fallbacks_noise(gpu_layout, request, size):
    x, options = spread_out(9, size).to(DEVICE), {"group_size": size, "rounding_seed": 2**40 + 1}
    with launching("fp_quantize"):
        rows = ops.fp_quantize(x, **options)
    request.getfixturevalue("without_kernels")
    assert (rows != ops.fp_quantize(x, **options)).float().mean() < 0.002


@every_format
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_other_dtypes(running, dtype, format):
    for group_size in (64, 20008):  # one that fits in registers, and one that is streamed
        with running("fp_dequantize"):
            assert_round_trip(spread_out(3, group_size, dtype=dtype), format)


def test_ties_round_away_from_zero(running):
    x = torch.tensor([6, 0.25, -0.25, 1.25, 2.5, -2.5, 5, -5], dtype=torch.bfloat16, device=DEVICE)
    with running("fp_quantize"):
        rows = ops.fp_quantize(x, format="E2M1", group_size=8)
    assert decode(rows, "e2m1", 8).tolist() == [[6, 0.5, -0.5, 1.5, 3, -3, 6, -6]]


@every_format
def test_stochastic_rounding_is_unbiased(running, format):
    repeats, x = 2000, spread_out(1, 48)
    options = {"format": format, "group_size": 48}
    with running("fp_quantize"):
        first, again, other = (
            ops.fp_quantize(x.repeat(repeats, 1).to(DEVICE), **options, rounding_seed=seed)
            for seed in (0, 0, 1)
        )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)

    drawn, (below, above) = decode(first, format, 48), neighbours(x, format)
    off_grid = torch.minimum((drawn.abs() - below).abs(), (drawn.abs() - above).abs())
    assert (off_grid <= 1e-6 * above).all()
    # Five standard deviations of the mean. Rounding to nearest is off by up to 45.
    assert ((drawn.mean(dim=0) - x).abs() <= 2.5 * (above - below) / repeats**0.5).all()
    assert drawn[:, x.abs().argmax()].unique().numel() == 1


@every_format
def test_extreme_groups_stay_to_themselves(running, format):
    x = spread_out(7, 16)
    x[0], x[1, 3], x[2, 15], x[3, 0], x[4] = 0, torch.nan, -torch.inf, 3e38, 1e-39
    options = {"format": format, "group_size": 16}
    with running("fp_quantize"):
        rows = ops.fp_quantize(x.to(DEVICE), **options)
        back = ops.fp_dequantize(rows, **options).cpu()
    assert not rows[0].any()
    assert not back[1:3].isfinite().any()
    assert back[3, 0] == x[3, 0]
    assert not back[[0, 4]].any()
    assert torch.equal(rows[5:], ops.fp_quantize(x[5:].to(DEVICE), **options))


def test_strided_and_empty_inputs():
    x = spread_out(64, 16).to(DEVICE).t()
    rows = ops.fp_quantize(x, group_size=32)
    assert torch.equal(rows, ops.fp_quantize(x.contiguous(), group_size=32))
    back = ops.fp_dequantize(rows, group_size=32)
    assert torch.equal(ops.fp_dequantize(rows[::2], group_size=32), back[::2])
    assert torch.equal(ops.fp_scales(rows).cpu(), from_rows(rows, "e4m3", 32)[1])
    assert ops.fp_dequantize(ops.fp_quantize(x[:0])).shape == (0, 512)


X, ROWS = torch.ones(16, device=DEVICE), torch.zeros(2, 12, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(
    ("op", "tensor", "options", "message"),
    [
        ("fp_quantize", X.double(), {}, "x is torch.float64"),
        ("fp_quantize", X, {"format": "e4m4"}, "one of e4m3, e5m2, e3m2, e4m7, e2m1"),
        ("fp_quantize", X, {"group_size": 5}, "16 elements do not split into groups of 5"),
        ("fp_quantize", X, {"group_size": 0}, "group_size must be a whole number"),
        ("fp_quantize", X, {"rounding_seed": -1}, "rounding_seed must be"),
        ("fp_quantize", X, {"out": ROWS[:1]}, "out has 12 elements, but the result has 24"),
        ("fp_quantize", X, {"out": ROWS.t()}, "must be contiguous"),
        ("fp_dequantize", ROWS, {"format": "e2m1"}, "has rows of 8 bytes"),
        ("fp_dequantize", ROWS, {"dtype": torch.int8}, "dtype must be"),
        ("fp_dequantize", ROWS, {"out": X[:8]}, "out has 8 elements"),
        ("fp_dequantize", ROWS, {"indexes": X}, "indexes is torch.float32"),
        ("fp_dequantize", ROWS, {"indexes": ROWS.int()}, "must have one"),
    ],
)
def test_bad_arguments_are_named(op, tensor, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(ops, op)(tensor, **{"group_size": 8, **options})


@pytest.mark.slow
def test_torch_can_check_and_compile_them():
    x, indexes = spread_out(2, 8).to(DEVICE), torch.tensor([1, 0], device=DEVICE)
    rows = ops.fp_quantize(x, group_size=8)
    torch.library.opcheck(torch.ops.ds_xpu.fp_quantize, (x, rows.clone(), "e4m3", 8, 3))
    torch.library.opcheck(torch.ops.ds_xpu.fp_dequantize, (rows, x.clone(), indexes, "e4m3", 8))

    def round_trip(x):
        rows = ops.fp_quantize(2 * x, group_size=8, rounding_seed=3)
        return ops.fp_dequantize(rows, group_size=8, indexes=indexes) + ops.fp_scales(rows)

    with launching("fp_dequantize"):
        compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    assert torch.equal(compiled, round_trip(x))
