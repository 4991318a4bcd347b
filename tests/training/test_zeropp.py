"""ZeRO++ on two nodes of two ranks. DeepSpeed quantizes gradients only when there are two nodes."""

import pytest

from tests.training.example_runs import (
    arguments,
    launch_examples,
    losses,
    shipped_config,
    write_config,
)

pytestmark = pytest.mark.slow

DTYPES = ("bf16", "fp16")
# Four ranks take a quarter of a CPU second for each step, so only one pair of runs is long.
STEPS = {("host", "bf16"): 200}
SHORT_STEPS = 20


@pytest.fixture(scope="module", params=["simulated", "host"])
def run(request, tmp_path_factory):
    device, folder = request.param, tmp_path_factory.mktemp("zeropp")
    plan = {}
    for dtype in DTYPES:
        steps = STEPS.get((device, dtype), SHORT_STEPS)
        for name in ("zero3", "zeropp"):
            config = shipped_config(name)
            if dtype == "fp16":
                config |= {"bf16": {"enabled": False}, "fp16": shipped_config("zero2_fp16")["fp16"]}
            path = write_config(folder / f"{name}-{dtype}.json", config)
            plan[f"{name} {dtype}"] = arguments(path, path.stem, steps=steps, log_every=10)
    plan["GPT-2's rows"] = arguments("zeropp-bf16.json", "gpt2", steps=3, vocab_size=50257)
    launcher = "deepspeed" if device == "simulated" else "fork"
    return launch_examples(plan, "zeropp.py", device=device, nodes=2, launcher=launcher, cwd=folder)


def launches(result, prefix):
    return sum(count for name, count in result["kernels"].items() if name.startswith(prefix))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_final_loss_is_within_2_percent_of_plain_zero3(run, dtype):
    plain, quantized = losses(run, f"zero3 {dtype}"), losses(run, f"zeropp {dtype}")
    assert quantized[-1] == pytest.approx(plain[-1], rel=0.02)
    assert quantized[-1] < 0.9 * quantized[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_rank_quantizes_weights_and_gradients_with_the_kernels_at_every_step(run, dtype):
    weights = ["quantize_fp16_int8", "dequantize_int8"]
    gradients = [f"quantize_{dtype}_int4", "quantized_reduction_int4", "dequantize_int4"]
    results = run.scenario(f"zeropp {dtype}")
    assert len(results) == 4
    for result in results:
        for kernel in weights + gradients:
            assert launches(result, kernel) >= launches(result, "partition_adam") >= SHORT_STEPS
    assert launches(run.scenario(f"zero3 {dtype}")[0], "quantize") == 0


def test_the_example_trains_with_the_rows_of_gpt2s_embedding(run):
    first, second, third = losses(run, "GPT-2's rows")
    assert first > second > third


@pytest.mark.parametrize("gradients", ["bf16", "fp16", "small bf16"])
def test_the_gradient_of_a_50257_row_embedding_is_the_ranks_average(run, gradients):
    for result in run.scenario(f"average {gradients}"):
        assert launches(result, "quantized_reduction") == 1
        assert result["gain"] == pytest.approx(1, abs=0.03)
        # Rounding to 4 bits twice costs 10%. Leaving one rank out would cost over 25%.
        assert result["error"] < 0.13
        # A row that was lost or misplaced would be off by about 1.1.
        assert result["worst_row"] < 0.5


@pytest.mark.parametrize("measure", ["payload", "wire"])
def test_a_third_of_the_bytes_cross_between_nodes(run, measure):
    plain, quantized = (
        sum(rank[measure] for rank in run.scenario(f"traffic {name}"))
        for name in ("zero3", "zeropp")
    )
    print(f"{measure} bytes per step: {plain:,.0f} with ZeRO-3, {quantized:,.0f} with ZeRO++")
    assert 0 < quantized <= plain / 3


@pytest.mark.parametrize("bits", [4, 8])
def test_inference_with_quantized_weights_uses_the_kernels(run, bits):
    result = run.scenario(f"inference {bits}")[0]
    assert result["kernels"] == {f"dequantize_uint{bits}_fp16": 2}
    assert 0 < result["error"] < 2 / 2**bits
