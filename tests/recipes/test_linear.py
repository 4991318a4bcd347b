"""`deepspeed.linear` trains LoRA on base weights that the FP quantizer keeps."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["host", "xpu"])
def run(request):
    return launch(Path(__file__).parent / "jobs" / "linear.py", device=request.param)


@pytest.mark.parametrize(
    ("scenario", "bits", "rows"), [("8 bits", 8, 32), ("6 bits in shards", 6, 16)]
)
def test_adapters_learn_beside_the_loaded_base(run, scenario, bits, rows):
    for result in run.scenario(scenario):
        # A base that was lost or garbled would leave an error near 1, which rank 4 cannot undo.
        assert result["losses"][0] > 0.3
        assert result["losses"][-1] < 0.03
        assert result["bytes"] == rows * (128 * bits // 8 + 4)
        assert result["unchanged"]
        assert f"fp_dequantize_fp{bits}_bf16" in result["kernels"]


def test_moving_a_copy_to_the_device_quantizes_it(run):
    for dtype, error in run.scenario("move"):
        assert dtype == "torch.uint8"
        assert 0 < error < 0.04
