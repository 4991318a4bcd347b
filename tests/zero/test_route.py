"""What each key of `zero_optimization` means to our route. A new key of DeepSpeed's fails here."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

JOB = Path(__file__).parent / "jobs/route.py"
# Our wrappers read these, or leave them to the parts of DeepSpeed's that they inherit.
SERVED = """
stage reduce_bucket_size allgather_bucket_size overlap_comm compute_grad_norm sub_group_size
offload_param offload_optimizer cpu_offload cpu_offload_param cpu_offload_use_pin_memory
prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
max_reuse_distance module_granularity_threshold leaf_module round_robin_gradients
parameter_alignment zero_quantized_weights zero_quantized_gradients load_from_fp32_weights
gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
pipeline_loading_checkpoint override_module_apply legacy_stage1 enable_sanity_checks
zero_quantized_nontrainable_weights
"""
# These only tune code of DeepSpeed's that ours replaces, and change no result.
HARMLESS = """
contiguous_gradients use_multi_rank_bucket_allreduce allgather_partitions allgather_sequential
retain_gpu_grad_partition_until_step ignore_unused_parameters memory_efficient_linear
log_trace_cache_warnings save_muon_momentum_buffer_in_memory
"""


@pytest.fixture(scope="module")
def run():
    return launch(JOB, check=False)


def test_every_key_is_served_harmless_or_a_reason_for_deepspeeds_code(run):
    found, _ = run.scenario("keys")
    assert set(found["all"]) <= {*SERVED.split(), *HARMLESS.split(), *found["reasons"]}
    assert all(found["reasons"].values()) and found["plain"] is None


def test_ranks_that_would_take_different_routes_are_refused(run):
    assert all(
        "same config, optimizer and DS_XPU_*" in each for each in run.scenario("disagreeing")
    )


def test_above_the_measured_count_rank_0_says_whose_collectives_run(run):
    found, _ = run.scenario("many ranks")
    assert found["wrapper"] == "Stage12Bucketed" and "more time above 1 ranks" in found["log"][-1]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_sixteen_ranks_train_as_plain_torch_with_sizes_that_do_not_divide():
    run = launch(JOB, "16", ranks=16, env={"DPCPP_CPU_NUM_CUS": "1"}, timeout=1700)
    for stage in (1, 2, 3):
        assert set(run.scenario(f"ZeRO-{stage}")) <= {"Stage12Scattered", "Stage3Blocks"}
