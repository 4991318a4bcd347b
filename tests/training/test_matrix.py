"""Every case of the matrix, on each kind of device, against a reference."""

from dataclasses import replace
from functools import cache

import pytest

from tests.rigs.launch import launch, usable_ranks
from tests.rigs.tools import REPO, require_path
from tests.training.example_runs import JOBS
from tests.training.matrix.cases import CASES, SCALE_POWER, STEPS
from tests.training.matrix.table import table

PLATFORMS = {
    "xpu": {"device": "xpu"},
    "xpu without fp64": {"device": "simulated", "fp64": False},
    "host": {"device": "host"},
}
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 1e-2}


def is_quick(platform, case):
    return platform == "xpu" and case.feature in ("AdamW", "Accumulation and clipping")


def each_run(condition=lambda case: True):
    runs = [
        pytest.param(
            platform,
            case,
            id=f"{platform}-{case.name}",
            marks=() if is_quick(platform, case) else pytest.mark.slow,
        )
        for platform in PLATFORMS
        for case in filter(condition, CASES)
    ]
    return pytest.mark.parametrize(("platform", "case"), runs)


def train(cases, **platform):
    # Muon and the MoE gate call torch.compile, which has no backend for the simulated device.
    env = {"TORCHDYNAMO_DISABLE": "1"}
    names = [case.name for case in cases]
    return launch(JOBS / "matrix.py", *names, env=env, check=False, **platform)


@cache
def matrix_run(platform, quick):
    cases = [case for case in CASES if is_quick(platform, case) == quick]
    if any(case.offload for case in cases):
        require_path("/usr/include/libaio.h", "apt install libaio-dev")
    options = PLATFORMS[platform]
    return train(cases, ranks=usable_ranks(options["device"], 2), **options)


def results_of(platform, case):
    return matrix_run(platform, is_quick(platform, case)).scenario(case.name)


@cache
def stock_run(ranks):
    cases = [case for case in CASES if case.compared_with != "torch" or stock_gets_wrong(case)]
    return train(cases, device="stock", ranks=ranks)


def stock_gets_wrong(case):
    return case.feature == "AdamW" and case.stage == 0 and case.dtype != "fp32"


def mean_losses(results):
    return [sum(step) / len(step) for step in zip(*(r["losses"] for r in results), strict=True)]


def expected_losses(case, ranks):
    from tests.training.matrix.reference import reference_losses

    if case.compared_with != "torch":
        return mean_losses(stock_run(ranks).scenario(case.name))
    return reference_losses(case, replicas=1 if case.model == "pipeline" else ranks)


@each_run()
def test_the_loss_matches_the_reference(platform, case):
    results = results_of(platform, case)

    expected = expected_losses(case, len(results))
    assert mean_losses(results) == pytest.approx(expected, abs=TOLERANCES[case.dtype])
    assert expected[0] - expected[-1] > 0.2
    for result in results:
        assert result["device"] == ("cpu" if platform == "host" else "xpu")
        if case.kernel:
            assert any(name.startswith(case.kernel) for name in result["kernels"])
        if case.offload:
            assert result["optimizer"].startswith("DeepSpeedCPU")


@pytest.mark.slow
@pytest.mark.parametrize("case", list(filter(stock_gets_wrong, CASES)), ids=lambda case: case.name)
def test_the_reference_notices_where_stock_deepspeed_trains_wrongly(case):
    stock = mean_losses(stock_run(2).scenario(case.name))
    assert stock != pytest.approx(expected_losses(case, 2), abs=3 * TOLERANCES[case.dtype])


@each_run(lambda case: case.dtype == "fp16")
def test_an_overflow_on_one_rank_skips_the_step_and_halves_the_scale_on_all(platform, case):
    for result in results_of(platform, case):
        assert result["skipped_steps"] == 1
        assert result["loss_scale"] == 2 ** (SCALE_POWER - 1)


@each_run(lambda case: case.offload == "nvme")
def test_nvme_offload_writes_to_disk(platform, case):
    expected = ["bfloat16params", "optimizer"] if case.offload_parameters else ["optimizer"]
    assert results_of(platform, case)[0]["swapped"] == expected


@each_run(lambda case: case.model == "checkpointed")
def test_checkpointed_activations_are_computed_twice(platform, case):
    assert results_of(platform, case)[0]["block_passes"] == 2 * STEPS


@pytest.mark.parametrize("fault", [{"clipping": 0.0}, {"clipping": 0.5}, {"accumulation": 1}])
def test_the_loosest_tolerance_would_notice_a_fault(fault):
    case = next(case for case in CASES if case.clipping and case.dtype == "bf16")
    faulty = expected_losses(replace(case, **fault), 2)
    assert faulty != pytest.approx(expected_losses(case, 2), abs=3 * max(TOLERANCES.values()))


def test_the_docs_hold_the_current_table():
    manual = (REPO / "docs/training.md").read_text()
    assert f"\n\n{table()}\n\n" in manual, "paste in: python -m tests.training.matrix.table"
