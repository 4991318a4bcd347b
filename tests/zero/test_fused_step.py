"""The fused step trains as the stock one does, and costs less."""

import math

import pytest

from tests.zero import cases
from tests.zero.runs import each_run

PARTITIONED = ("ZeRO-2", "ZeRO-3", "BF16_Optimizer")
WRAPPERS = (*PARTITIONED, "FP16_Optimizer", "FP16_UnfusedOptimizer")
# In steps of the dtype at the largest value. The two norms differ in their last bits, and a
# second moment doubles that.
TOLERANCE = 16
# Here the stock step rounds the clipped gradients to bf16, and ours does not. So moments may differ
# by a step of bf16, and masters by that share of the learning rate.
CLIPPED_IN_BF16 = {"model: Tied pipeline, ZeRO-0, bf16": (2**16, 2**16 * 0.02)}


def named(scenario, wrappers):
    return [f"{scenario}, {wrapper}" for wrapper in wrappers]


def assert_same(result, of_moments=TOLERANCE, of_others=TOLERANCE):
    for number, step in enumerate(result["steps"]):
        for name, error in step["errors"].items():
            assert error <= (of_moments if "exp_avg" in name else of_others), (number, name)
        ours, theirs = step["facts"]
        assert ours == theirs, number
        ours, theirs = step["norm"]
        # The stock norm of gradients near 1e-25 is 0, since their squares underflow.
        assert ours == theirs or ours == pytest.approx(theirs, rel=2e-6, abs=1e-20), number


def launches(kernels, prefix):
    return sum(count for kernel, count in kernels.items() if kernel.startswith(prefix))


def assert_fused_and_same(ranks, *tolerances):
    for result in ranks:
        assert_same(result, *tolerances)
        assert launches(result["kernels"], "partition_") > 0
        assert launches(result["kernels"], ("adam", "lion")) == 0
        assert launches(result["stock kernels"], ("partition_", "square_sums")) == 0


@each_run(*cases.TOYS)
def test_each_step_agrees_with_the_stock_one(name, ranks):
    assert_fused_and_same(ranks)
    first = ranks[0]
    assert (launches(first["kernels"], "square_sums") > 0) != name.startswith("neither")
    unchecked = name.startswith(("neither", "no overflow check"))
    skipped = first["steps"][-2]["facts"][0]["skipped"]
    assert skipped == 0 if unchecked else skipped >= 2


@each_run("AdamW, ZeRO-2, bf16", "AdamW, ZeRO-3, fp32")
def test_the_norm_of_tiny_gradients_is_right(name, ranks):
    norms = [ranks[0]["steps"][cases.EVENTS.index(size)]["norm"][0] for size in (1e-25, 1.0)]
    assert norms[0] / norms[1] == pytest.approx(1e-25, rel=0.2, abs=0)


@each_run(*cases.TENSOR_PARALLEL, *cases.SEQUENCE_PARALLEL)
def test_model_parallel_ranks_count_each_gradient_once(name, ranks):
    assert_fused_and_same(ranks)
    for result in ranks:
        assert result["steps"][0]["norm"][0] == pytest.approx(result["first norm"], rel=0.005)


@each_run(*(f"model: {case.name}" for case in cases.MODELS))
def test_the_matrix_agrees_with_the_stock_step(name, ranks):
    assert_fused_and_same(ranks, *CLIPPED_IN_BF16.get(name, ()))
    assert 0 < ranks[0]["steps"][0]["norm"][0] < math.inf


@each_run(*cases.SLICED_BY_DEEPSPEED)
def test_autotp_and_autoep_agree_with_the_stock_step(name, ranks):
    assert_fused_and_same(ranks)
    assert all(result["share of the model"] < 0.75 for result in ranks)
    assert ranks[0]["steps"][0]["norm"][0] > 1, "the gradients must be clipped"


@each_run(*cases.OFFLOADED)
def test_the_stock_offload_step_takes_the_kernels_norm(name, ranks):
    for result in ranks:
        assert_same(result)
        assert all(kernel.startswith(("square_sums", "checksum")) for kernel in result["kernels"])
        assert launches(result["kernels"], "square_sums")


@each_run("fp64 copies, ZeRO-2", "fp64 copies, ZeRO-3")
def test_the_stock_offload_step_makes_no_fp64_copy(name, ranks):
    assert ranks[0]["ours"] <= 1 < ranks[0]["stock"]
    assert ranks[0]["lines"][0] == (
        "ds_xpu: DeepSpeed's stock optimizer step is in use, not the fused one, since "
        "reduce_scatter is off."
    )


@each_run(*named("costs", [*WRAPPERS, "torch's AdamW"]))
def test_the_host_waits_once_and_no_temporary_is_large(name, ranks):
    for result in ranks:
        fused, stock = result["fused"], result["stock"]
        assert fused["waits"] == 1 < stock["waits"]
        assert fused["waits of the throughput timer"] == stock["waits of the throughput timer"] == 1
        assert fused["temporary bytes per parameter"] < 0.1
        # BF16_Optimizer keeps whole fp32 gradients all along.
        assert stock["temporary bytes per parameter"] > 1 or "BF16" in name


@each_run(*named("debugging API", PARTITIONED))
def test_safe_get_and_set_work(name, ranks):
    assert_fused_and_same(ranks)
    assert all(result["seen"] == 9 and result["seen error"] <= TOLERANCE for result in ranks)


@each_run(*named("hooks", WRAPPERS), "gradient hook")
def test_hooks_are_called_alike_and_take_effect(name, ranks):
    assert_fused_and_same(ranks)
    ours, theirs = ranks[0]["calls"]
    assert ours == theirs and len(ours) >= 6


@each_run("replaced step, ZeRO-2")
def test_a_step_that_the_script_replaced_is_called(name, ranks):
    assert_same(ranks[0])
    ours, theirs = ranks[0]["calls"]
    assert ours == theirs and len(ours) == 12


@each_run("step replaced midway", "gradients in one place")
def test_odd_scripts_train_as_with_the_stock_step(name, ranks):
    assert_fused_and_same(ranks)


@each_run("torch's scheduler")
def test_torchs_schedulers_work_without_a_warning(name, ranks):
    assert_fused_and_same(ranks)
    assert ranks[0]["warnings"] == []
    assert ranks[0]["steps"][-1]["facts"][0]["lr"][0] == pytest.approx(0.02 / 8)


@each_run(*named("moved parameter", ["ZeRO-2", "FP16_Optimizer"]))
def test_a_parameter_that_the_script_moved_still_learns(name, ranks):
    assert_fused_and_same(ranks)


@each_run(*named("timers", ["ZeRO-2", "ZeRO-3", "FP16_Optimizer"]))
def test_the_wall_clock_breakdown_has_the_step(name, ranks):
    assert {"optimizer_step", "basic_step"} & set(ranks[0]["logged"])
    assert ranks[0]["running"] == []


@each_run(*named("offload_states", ["ZeRO-2", "ZeRO-3"]))
def test_states_can_be_offloaded_between_steps(name, ranks):
    assert_fused_and_same(ranks)


@each_run(*named("repeats", ["ZeRO-2", "ZeRO-3"]))
def test_a_run_repeats_bit_for_bit(name, ranks):
    for result in ranks:
        assert set(result["errors"].values()) == {0}
        assert result["norms"][0] == result["norms"][1]


@each_run(
    *named("checkpoints", [*WRAPPERS, "torch's AdamW"]),
    *named("universal checkpoints", [*PARTITIONED, "torch's AdamW"]),
)
def test_checkpoints_pass_between_the_steps_both_ways(name, ranks):
    for result in ranks:
        assert len(result["steps"]) == 2
        assert_same(result)


@each_run("log lines")
def test_rank_0_says_which_step_is_in_use_and_why(name, ranks):
    first, *others = ranks
    reasons = {
        "switched off": "DS_XPU_FUSED_STEP is off",
        "Muon": "not MuonWithAuxAdam",
        "torch's NAdam": "not torch.optim.NAdam",
        "amsgrad": "amsgrad=True",
        "subclass": "not Mine",
        "fp16 autocast": "GradScaler",
        "no wrapper": "fp32 without ZeRO",
    }
    assert first["fused"] == {
        "lines": [
            "ds_xpu: the fused optimizer step is in use, since it serves FusedAdam at ZeRO-2."
        ],
        "from the config": None,
    }
    for job, reason in reasons.items():
        line, *more = first[job]["lines"]
        assert all("DeepSpeed's own collectives are in use" in each for each in more)
        assert "stock optimizer step is in use" in line and reason in line
        assert first[job]["from the config"]
    assert not any(job["lines"] for other in others for job in other.values())
