"""bf16 masters and 8-bit moments under DeepSpeed."""

import pytest

from tests.zero.runs import each_run

PARTITIONED = ("ZeRO-2", "ZeRO-3", "BF16_Optimizer")
# The distance of 8-bit moments from exact ones, as a share of their length.
CODE_ERROR = 0.06


def copies(name, ranks):
    """Below ZeRO-3, several ranks hold their masters interleaved, and so apart from the weights."""
    return 1 if len(ranks) == 1 or "ZeRO-3" in name else 2


@each_run(
    "progress, Adam, ZeRO-1",
    "progress, AdamW, ZeRO-2",
    "progress, Lion, ZeRO-2",
    "progress, AdamW, ZeRO-3",
)
def test_bf16_masters_learn_from_small_updates(name, ranks):
    for result in ranks:
        assert result["share"] == pytest.approx(1, abs=0.04)
        assert result["copies"] == copies(name, ranks)
    (line,) = ranks[0]["lines"]
    assert "stochastically" in line


@each_run("nearest")
def test_rounding_to_nearest_learns_nothing_and_is_warned_of_once(name, ranks):
    first, second = ranks[0]
    assert first["share"] == 0
    assert ["to nearest" in line for line in first["lines"] + second["lines"]] == [0, 1, 0]


@each_run("peak, fp32 masters", "peak, bf16 masters", "peak, 8-bit moments", "peak, stock")
def test_the_peak_of_zero2_on_one_device(name, ranks):
    low, high = {
        "peak, stock": (21.5, 22.5),
        "peak, fp32 masters": (16, 16.3),
        "peak, bf16 masters": (8, 8.5),
        "peak, 8-bit moments": (6, 6.5),
    }[name]
    assert low <= ranks[0] <= high


@each_run(
    "resume, bf16 masters, ZeRO-2",
    "resume, bf16 masters, ZeRO-3",
    "resume, 8 bits, ZeRO-0, fp32",
    "resume, 8 bits, ZeRO-0, bf16",
    "resume, 8 bits, ZeRO-1, fp16",
    "resume, 8 bits, ZeRO-2, bf16 masters",
    "resume, 8 bits, ZeRO-3, bf16 masters",
    "resume, 8 bits, ZeRO-3, stock step",
)
def test_resuming_is_exact_and_zero_to_fp32_merges(name, ranks):
    for result in ranks:
        assert set(result["errors"].values()) == {0}
        assert (result["optimizer"] == "AdamW8bit") == ("8 bits" in name)
        assert (result["master"] == "torch.bfloat16") == ("bf16 masters" in name)
        assert any("8bit" in kernel for kernel in result["kernels"]) == ("8 bits" in name)
        fused = any(kernel.startswith("square_sums") for kernel in result["kernels"])
        assert fused != name.endswith(("ZeRO-0, fp32", "stock step"))
        assert "ZeRO-0" in name or result["merged"]


@each_run("saved master")
def test_a_rank_saves_only_its_own_partition_of_the_weights(name, ranks):
    assert all(0 < saved <= partition for saved, partition in ranks)


@each_run("set master")
def test_setting_a_bf16_master_keeps_the_replicas_equal(name, ranks):
    assert ranks == [[0.5]] * len(ranks)


@each_run("offload_states, bf16 masters", "offload_states, 8 bits")
def test_offloading_states_changes_nothing(name, ranks):
    for result in ranks:
        assert set(result["errors"].values()) == {0}
        assert (result["copies"], result["moment"]) == (copies(name, ranks), 0)


@each_run(*(f"values, {wrapper}" for wrapper in PARTITIONED))
def test_the_debugging_api_reads_and_writes_values(name, ranks):
    for result in ranks:
        assert result["from AdamW's"] > 0
        assert max(result.values()) < CODE_ERROR


@each_run(*(f"conversions, {wrapper}" for wrapper in PARTITIONED))
def test_checkpoints_pass_to_and_from_adamw_and_through_universal_ones(name, ranks):
    for result in ranks:
        assert len(result) == 6
        for way, outcome in result.items():
            encoded = "to AdamW8bit" in way
            assert outcome["moments"] < (CODE_ERROR if encoded else 0.005), way
            assert outcome["holds values"] != encoded, way
            assert outcome["same weight"] and outcome["steps"] == [4], way


@each_run("refusals")
def test_what_8_bits_cannot_do_is_refused_by_initialize(name, ranks):
    for result in ranks:
        for job in ("nvme", "partly", "client, partly"):
            assert "cannot be offloaded by DeepSpeed's own step" in result[job]
        assert "Remove elastic_checkpoint" in result["elastic"]
        assert "takes no torch_adam" in result["unknown key"]


@each_run("shared weights")
def test_copies_of_a_weight_never_drift_apart(name, ranks):
    first = ranks[0]
    assert all(result["copy"] == first["copy"] for result in ranks)
    assert "stochastically" in first["even"][0]
    for job in ("uneven", "tied"):
        assert "random rounding would make them diverge" in first[job]
    assert "would drift apart" in first["our AdamW, uneven"]
    assert "tensor parallelism" in first["8-bit slices"]
    assert "tied across pipeline stages" in first["8-bit tied"]


@each_run("rounding refusals")
def test_bf16_masters_are_never_rounded_to_nearest_unasked(name, ranks):
    for result in ranks:
        assert all("rounds bf16 masters to nearest" in each for each in result["refusals"].values())
        assert set(result["changed"].values()) == {0}


@each_run("fp32 adapters")
def test_fp32_adapters_learn_beside_bf16_masters(name, ranks):
    assert ranks == [{"share": pytest.approx(1, abs=0.06), "dtype": "torch.float32"}] * len(ranks)
