import json
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import launch

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parent / "jobs"
SAMPLES = 16
PACKAGES = ["lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"]
PRECISIONS = ["bf16-mixed", "bf16-true"]
STRATEGIES = ["auto", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]

# Lightning keeps the first process group, so the case about backends goes first.
DISTRIBUTED = [
    *([package, "slurm_ccl_unused", "bf16-mixed"] for package in PACKAGES),
    *([package, "ddp_find_unused_parameters_true", "bf16-true"] for package in PACKAGES),
    *([package, "object_stage_2", "bf16-mixed"] for package in PACKAGES),
    *([p, s, precision] for p in PACKAGES[:2] for s in STRATEGIES for precision in PRECISIONS),
]
HOOKED = ["lightning.pytorch", "own_class_with_hook", "bf16-mixed"]
ALONE = [
    [package, "auto", precision, devices]
    for package in PACKAGES
    for precision, devices in [("bf16-mixed", 1), ("bf16-true", [1]), ("16-mixed", 1)]
]
LAUNCHES = {
    ("xpu", 2): [*DISTRIBUTED, HOOKED],
    ("host", 2): [case for case in DISTRIBUTED if case[0] in PACKAGES[:2] and "mixed" in case[2]],
    ("xpu", 1): ALONE,
}


@cache
def run(device, ranks):
    return launch(
        JOBS / "lightning_fits.py",
        json.dumps(LAUNCHES[device, ranks]),
        device=device,
        ranks=ranks,
        devices=2,
        launcher="fork" if ranks > 1 else "python",
        env={"FORK_PRELOAD": "ds_xpu.lightning"},
        check=False,
    )


def assert_trained(seen, device, strategy, precision):
    half = "torch.float16" if precision == "16-mixed" else "torch.bfloat16"
    # DeepSpeed keeps its fp32 weights in the optimizer, not in the model.
    weight = half if "true" in precision or "stage" in strategy else "torch.float32"
    assert seen["logits"] == f"{device} {half}"
    assert seen["weight"] == f"{device} {weight}"
    assert seen["losses"][-1] < seen["losses"][0] / 2


@pytest.mark.parametrize("case", ALONE, ids=str)
def test_one_device_is_the_xpu_that_was_asked_for(case):
    _, strategy, precision, devices = case
    [seen] = run("xpu", 1).scenario(str(case))
    assert_trained(seen, "xpu:1" if devices == [1] else "xpu:0", strategy, precision)
    assert seen["backend"] is None
    assert (seen["loss_scale"] > 1) == (precision == "16-mixed")


@pytest.mark.parametrize(
    ("device", "case"), [(d, case) for d in ("xpu", "host") for case in LAUNCHES[d, 2]], ids=str
)
def test_two_devices_share_the_samples(device, case):
    _, strategy, precision = case
    first, second = ranks = run(device, 2).scenario(str(case))

    one_epoch = first["samples"][: SAMPLES // 2] + second["samples"][: SAMPLES // 2]
    assert sorted(one_epoch) == list(range(SAMPLES))
    assert first["weight_sum"] == second["weight_sum"]
    for index, seen in enumerate(ranks):
        assert_trained(seen, f"xpu:{index}" if device == "xpu" else "cpu", strategy, precision)
        assert seen["backend"] == ("xccl" if device == "xpu" else "gloo")
        assert seen["mean_rank"] == 0.5
        assert seen["stage"] == (int(strategy[-1]) if "stage" in strategy else None)


def test_a_model_fitted_with_stage_3_can_be_tested_on_its_device():
    ranks = run("xpu", 2).scenario(str(["lightning.pytorch", "deepspeed_stage_3", "bf16-mixed"]))
    assert [seen["tested_on"] for seen in ranks] == [0, 1]


def test_oneccl_learns_the_local_rank_where_only_lightning_knows_it():
    ranks = run("xpu", 2).scenario(str(DISTRIBUTED[0]))
    assert [seen["oneccl_rank"] for seen in ranks] == ["0", "1"]


def test_a_ddp_communication_hook_runs_at_every_step():
    for seen in run("xpu", 2).scenario(str(HOOKED)):
        assert seen["hook_calls"] == len(seen["losses"])


@pytest.fixture(scope="module")
def setup():
    return launch(JOBS / "lightning_setup.py", device="simulated", launcher="python").results[0]


@pytest.mark.parametrize(
    ("devices", "indices"),
    [
        *((everything, [0, 1]) for everything in ("auto", -1, "-1", 2, " 2 ")),
        ("1,", [1]),
        ("1, 0", [1, 0]),
        ([1], [1]),
    ],
)
def test_devices_are_read_as_for_cuda(setup, devices, indices):
    assert setup["devices"][repr(devices)] == indices


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        *((too_many, "more than the 2 visible") for too_many in (3, 10**12, [2])),
        ([0, 0], "twice"),
        *((malformed, "is not a count") for malformed in ("two", -2, [0.0])),
    ],
)
def test_impossible_devices_are_refused(setup, devices, cause):
    assert cause in setup["devices"][repr(devices)]


def test_refusals_say_what_to_use(setup):
    assert "ds_xpu.lightning.for_xpu(DDPStrategy)" in setup["own_stock_subclass"]
    assert "use DDPStrategy" in setup["dp"]
    assert "whose device is cpu" in setup["on_the_cpu"]
    assert "DDPStrategy, DeepSpeedStrategy" in setup["for_xpu_of_fsdp"]
    assert "ZE_AFFINITY_MASK" in setup["deepspeed_on_second"]


def test_strategies_can_be_sent_to_spawned_ranks(setup):
    assert setup["pickles"] == [True, True]


def test_other_accelerators_are_left_alone(setup):
    assert setup["on_cpu"] == ["cpu", "cpu"]


def test_auto_and_gpu_choose_the_xpus():
    job = Path(__file__).parent / "jobs/lightning_auto.py"
    (found,) = launch(job, device="simulated", launcher="python", devices=2).results
    assert found["auto"] == found["gpu"] == ["xpu:0", "xpu:1", "xpu:0"]
    assert found["cpu"] == "cpu"
