"""The estimate against the peak that real DeepSpeed reaches on the simulated device."""

from io import BytesIO

import pytest

from ds_xpu.planner.config.job import Job
from ds_xpu.report.explain import explain
from tests.report import peaks
from tests.report.peaks import as_in_a_probe  # noqa: F401

# By family, the length and the bucket. They put the peak in different phases.
SHAPES = {"gpt2": (32, 50_000), "qwen2": (128, 200_000), "bert": (96, 1_000_000)}
CPU = {"device": "cpu"}
BF16_SWITCHES = ["enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states"]
BF16_MASTERS = {"bf16": dict.fromkeys(BF16_SWITCHES, True)}
EIGHT_BIT = {"optimizer": {"type": "AdamW8bit", "params": {"lr": 1e-3}}}
LION = {"optimizer": {"type": "Lion", "params": {"lr": 1e-4}}}
INT8 = {"zero_quantized_nontrainable_weights": True}
LORA = {"lora_rank": 8, "checkpointing": True}
STREAMED = {"ds_xpu": {"frozen_bytes_on_card": 100_000, "mlp_tile_tokens": 32}}
pytestmark = pytest.mark.filterwarnings("ignore:.*_checkpointing.* is deprecated")


def case(family, stage, zero=None, top=None, **script):
    seq_len, bucket = SHAPES[family]
    sizes = {
        "reduce_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket // 2,
        "stage3_max_live_parameters": 2 * bucket,
        "stage3_max_reuse_distance": 2 * bucket,
        "stage3_param_persistence_threshold": 1000,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        **(top or {}),
    }
    return {"family": family, "config": config, "seq_len": seq_len, "fused": True, **script}


MATRIX = {
    f"{family}-zero{stage}-{'fused' if fused else 'stock'}": case(family, stage, fused=fused)
    for family in SHAPES
    for stage in range(4)
    for fused in (True, False)
}
ACCUMULATING = {"gradient_accumulation_steps": 2}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
FEATURES = {
    **{f"accumulating-{stage}": case("gpt2", stage, top=ACCUMULATING) for stage in range(4)},
    **{f"fp32-sums-{stage}": case("gpt2", stage, top=FP32_SUMS) for stage in (1, 2, 3)},
    **{f"fp32-{stage}": case("gpt2", stage, top={"bf16": {}}) for stage in (0, 2, 3)},
    **{f"checkpoints-{stage}": case("bert", stage, checkpointing=True) for stage in (1, 3)},
    "checkpoints-of-split-layers": case("gpt2", 3, checkpointing=True),
    **{f"lora-{stage}": case("qwen2", stage, lora_rank=8, checkpointing=True) for stage in (2, 3)},
    **{f"offload-{stage}": case("gpt2", stage, {"offload_optimizer": CPU}) for stage in (2, 3)},
    **{f"bf16-masters-{stage}": case("gpt2", stage, top=BF16_MASTERS) for stage in (1, 2, 3)},
    **{f"8-bit-{stage}": case("gpt2", stage, top=EIGHT_BIT) for stage in (0, 3)},
    **{f"lion-0-{on}": case("gpt2", 0, top=LION, fused=on) for on in (True, False)},
    "leanest": case("gpt2", 2, top=BF16_MASTERS | EIGHT_BIT, checkpointing=True),
    **{
        f"{base}-base": case("qwen2", 3, INT8, {"ds_xpu": {"frozen_base": base}}, **LORA)
        for base in ("int8", "nf4")
    },
    "streamed-base": case("qwen2", 3, {"offload_param": CPU}, STREAMED, **LORA),
    "accumulating-stock": case("gpt2", 2, top=ACCUMULATING, fused=False),
    "offload-all": case("gpt2", 3, {"offload_optimizer": CPU, "offload_param": CPU}),
    "overlap": case("gpt2", 2, {"overlap_comm": True, "reduce_bucket_size": 300_000}),
    "micro-batch": case("qwen2", 2, top={"train_micro_batch_size_per_gpu": 3}),
}


def estimated(case, ranks, monkeypatch):
    from ds_xpu.planner.config.memory import check_memory
    from ds_xpu.planner.config.parser import parse

    monkeypatch.setenv("DS_XPU_FUSED_STEP", str(int(case["fused"])))
    parsed, _ = parse(case["config"])
    parsed.settle_batch(ranks)
    script = {key: case[key] for key in ("seq_len", "checkpointing", "lora_rank") if key in case}
    job = Job(gpus=ranks, **script)
    return check_memory(parsed, job, peaks.opened(case["model"]), ranks).peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_estimate_is_near_the_measured_peak(ranks, tmp_path, monkeypatch):
    cases = MATRIX | (FEATURES if ranks == 2 else {})
    cases = {
        name: each | {"model": peaks.save_model(tmp_path, each["family"])}
        for name, each in cases.items()
    }
    run = peaks.measure(cases, tmp_path, ranks)
    estimates = {name: estimated(each, ranks, monkeypatch) for name, each in cases.items()}
    ratios = {name: estimate / peaks.worst_peak(run, name) for name, estimate in estimates.items()}
    assert explain(BytesIO(run.output.encode())).tables[0].rows == []  # a healthy job's log
    print({name: round(ratio, 3) for name, ratio in ratios.items()})
    assert {name: ratio for name, ratio in ratios.items() if not 0.95 <= ratio <= 1.15} == {}
