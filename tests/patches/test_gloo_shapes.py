"""Host ranks and the simulated device gather and scatter whatever XCCL would."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch


@pytest.mark.parametrize("device", ["host", "xpu"])
def test_only_the_number_of_elements_matters(device):
    run = launch(
        Path(__file__).parent / "jobs" / "gloo_shapes.py", device=device, launcher="torchrun"
    )
    for name, count in {"scalar": 1, "stack": 6, "column": 3, "coalesced": 6}.items():
        for rank, (gathered, scattered) in enumerate(run.scenario(name)):
            assert gathered == list(range(2 * count))
            assert scattered == [2 * n for n in range(rank * count, (rank + 1) * count)]
    assert run.scenario("too small") == ["refused"] * 2
