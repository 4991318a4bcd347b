from pathlib import Path

import pytest

from tests.rigs.launch import launch


@pytest.fixture(scope="module", params=["xpu", pytest.param("host", marks=pytest.mark.slow)])
def run(request):
    return launch(Path(__file__).parent / "jobs/distributed.py", device=request.param, check=False)


def test_bf16_replicas_stay_identical_under_ddp(run):
    first, second = run.scenario("ddp")
    assert first["losses"] != second["losses"]
    assert first["weights"] == second["weights"]
    assert first["losses"][-1] < first["losses"][0] / 4
    assert first["kernels"] == {"adam_bf16_stochastic": 20}


def test_fsdp2s_sharded_parameters_train_as_with_torchs_adamw(run):
    for ours, torchs in zip(run.scenario("fsdp2"), run.scenario("fsdp2 with torch's"), strict=True):
        assert ours["weights"] == pytest.approx(torchs["weights"], abs=1e-5)
        assert ours["kernels"] == {"adam_fp32": 4}


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed_takes_it_in_place_of_torchs_adamw(run, stage):
    for rank in run.scenario(f"zero{stage}"):
        assert rank["losses"] == pytest.approx(rank["torch"], rel=0.01)
        assert rank["resumed"] == rank["losses"][4:]
        launches = sum(count for name, count in rank["kernels"].items() if "adam_fp32" in name)
        assert launches >= 12  # without ZeRO, DeepSpeed adds a warm-up step
