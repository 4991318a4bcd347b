import json

import pytest

from ds_xpu.report.config.job import Job
from ds_xpu.report.config.source import read_config
from ds_xpu.report.findings import GIB
from tests.rigs.tools import REPO

MICRO = "train_micro_batch_size_per_gpu"
BASE = {MICRO: 2, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}
TRAINER = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps"], "auto")},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    **dict.fromkeys(["train_batch_size", MICRO, "gradient_accumulation_steps"], "auto"),
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
    "activation_checkpointing": {"partition_activations": True, "number_checkpoints": None},
    "flops_profiler": {"enabled": False, "profile_step": 1, "output_file": None},
    "aio": {"block_size": 1048576, "queue_depth": 8},
    "checkpoint": {"load_universal": False, "tag_validation": "Warn"},
    "torch_autocast": {"enabled": False, "dtype": "bfloat16"},
    "autotuning": {"enabled": False},
    "communication_data_type": "fp32",
}


def judged(config, **job):
    from ds_xpu.report.config.judge import judge

    checks, rows = judge(config, Job(**job))
    return [check for check in checks if check.status != "ok"], rows


def zero(**settings):
    return {"zero_optimization": settings}


@pytest.mark.parametrize("path", sorted(REPO.glob("examples/configs/*.json")), ids=lambda p: p.name)
def test_example_configs_are_clean(path):
    config, checks = read_config(path.read_bytes(), path.name)
    assert checks + judged(config, gpus=8, nodes=2)[0] == []


def test_trainers_auto_values_are_allowed():
    assert judged(TRAINER, gpus=3)[0] == []


@pytest.mark.parametrize(
    ("change", "check_id", "status", "words"),
    [
        ({"zero_optimisation": {"stage": 2}}, "unknown-key", "fail", "mean zero_optimization?"),
        (zero(stage=2, overlap_com=True), "unknown-key", "fail", "zero_optimization.overlap_comm?"),
        (zero(Stage=2), "unknown-key", "fail", "zero_optimization.stage?"),
        (zero(stage=3, offload_param={"devise": "cpu"}), "unknown-key", "fail", "param.device?"),
        ({"overlap_comm": True}, "unknown-key", "fail", "zero_optimization.overlap_comm?"),
        (zero(gradient_clipping=1), "unknown-key", "fail", "mean gradient_clipping?"),
        ({"aio": {"que_depth": 8}}, "unknown-key", "fail", "silently ignores"),
        ({"optimizer": {"type": "Adam", "params": {"beta": 1}}}, "unknown-key", "fail", "betas?"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "unknown-key", "fail", "optimizer.params.lr?"),
        ({"my_notes": "run 7"}, "unknown-key", "warn", "unless your script reads it"),
        ({"amp": {"enabled": True}}, "removed-key", "fail", "Apex"),
        (zero(stage=3, mics_shard_size=2), "removed-key", "fail", "MiCS"),
        ({"fp16": True}, "value", "fail", '"fp16": {...}'),
        ({"pipeline": None}, "value", "fail", "must be a section"),
        ({"gradient_clipping": "none"}, "value", "fail", "must be a number"),
        (zero(stage=2) | {"optimizer": {"type": 3}}, "value", "fail", "has no type"),
        (
            {"optimizer": {"type": "Adam", "params": {"fused": True}}},
            "unknown-key",
            "fail",
            "refuses",
        ),
        ({"gradient_clipping": "1.0"}, "value", "fail", '"gradient_clipping": 1.0'),
        ({"wall_clock_breakdown": "False"}, "value", "fail", ": false"),
        ({"optimizer": {"type": "AdamV"}}, "value", "fail", "Did you mean Adam"),
        ({"scheduler": {"type": "warmuplr"}}, "value", "fail", "WarmupLR?"),
        (zero(stage=4), "parser", "fail", "zero_optimization.stage"),
        ({"fp16": {"enabled": True}}, "parser", "fail", "simultaneously"),
        ({MICRO: None}, "batch", "fail", f"needs {MICRO}"),
        ({MICRO: 0}, "batch", "fail", "above 0"),
        ({"train_batch_size": 12}, "batch", "fail", "not a multiple of"),
        ({"train_batch_size": 32, "gradient_accumulation_steps": 2}, "batch", "fail", "4 devices"),
        (zero(stage=1) | {"optimizer": {"type": "Lamb"}}, "conflict", "fail", "untested"),
        (zero(stage=3, offload_param={"device": "nvme"}), "conflict", "fail", "nvme_path"),
        (zero(stage=3, zero_hpz_partition_size=3), "conflict", "fail", "does not divide"),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, "conflict", "fail", "model is bf16"),
        ({"aio": {"use_gds": True}}, "ops", "fail", "async_io"),
        ({"compile": {"deepcompile": True}}, "ops", "fail", "engine.compile()"),
        ({"deterministic_mode": True}, "ops", "fail", "NVIDIA"),
        (zero(stage=3, zero_quantized_gradients=True), "no-effect", "warn", "one node"),
        (zero(stage=2, zero_quantized_weights=True), "no-effect", "warn", "stage 2"),
        (zero(stage=2, offload_param={"device": "cpu"}), "no-effect", "warn", "offload_param"),
    ],
)
def test_one_fault_gives_one_finding(change, check_id, status, words):
    (finding,), _ = judged(BASE | change, gpus=4)
    assert (finding.id, finding.status) == (f"config.{check_id}", status)
    assert words in f"{finding.summary} {finding.fix}"


def test_a_misspelt_key_does_not_hide_other_faults():
    findings, _ = judged(BASE | zero(stage=2, overlap=True, offload_param={"device": "cpu"}))
    assert [finding.id for finding in findings] == ["config.unknown-key", "config.no-effect"]


def test_batch_counts_only_data_parallel_devices():
    batch = {"train_batch_size": 4, "gradient_accumulation_steps": 1}
    assert judged(BASE | batch)[0] == []
    assert judged(BASE | batch | {"tensor_parallel": {"autotp_size": 4}}, gpus=8)[0] == []


def test_nvme_without_libaio(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-nostdinc")
    offload = {"device": "nvme", "nvme_path": "/scratch"}
    (finding,), _ = judged(BASE | zero(stage=3, offload_param=offload))
    assert finding.id == "config.ops" and "libaio-dev" in finding.fix


# The ZeRO paper's example (arXiv 1910.02054, figure 1): 7.5e9 parameters on 64 devices.
@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_memory_matches_the_zero_paper(stage, gigabytes):
    _, rows = judged(BASE | zero(stage=stage), params=7_500_000_000, gpus=64)
    assert sum(row["size_gib"] for row in rows) * GIB / 1e9 == pytest.approx(gigabytes, abs=0.15)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@pytest.mark.parametrize(
    ("settings", "billions", "gpus", "device", "expected"),
    [
        ({"stage": 2}, 7, 4, "b60", [("config.memory", "fail")]),
        ({"stage": 3}, 7, 5, "b60", [("config.memory", "warn")]),
        ({"stage": 3}, 7, 4, "max1100", []),
        ({"stage": 2, **OFFLOAD}, 3, 1, "b580", []),
        ({"stage": 2, **OFFLOAD}, 3, 1, "a770", [("config.allocation", "warn")]),
        ({"stage": 2, **OFFLOAD}, 2, 1, "a770", []),
        ({"stage": 3, **OFFLOAD}, 3, 2, "a770", []),
        ({"stage": 2, "reduce_bucket_size": 3e9}, 1, 4, "a770", [("config.allocation", "warn")]),
    ],
)
def test_fit(settings, billions, gpus, device, expected):
    findings, _ = judged(BASE | zero(**settings), params=billions * 10**9, gpus=gpus, device=device)
    assert [(finding.id, finding.status) for finding in findings] == expected


@pytest.mark.parametrize(
    ("text", "check_id", "status", "words"),
    [
        ('\ufeff{"a": 1}', "encoding", "warn", "byte-order mark"),
        ('\ufeff{"a": "auto"}', "encoding", "fail", "Trainer"),
        ('{\r\n"a": 1 // why\r\n}', "strict-json", "warn", "line 2"),
        ('{"a": "auto",\n\n}', "strict-json", "fail", "line"),
        ('{\n"a": {"b": 1\n', "syntax", "fail", "line"),
        ('{"a": 1, "a": 2}', "syntax", "fail", '"a" is given 2 times'),
        ("[1]", "syntax", "fail", "no object"),
        ("", "syntax", "fail", "no object"),
        ('{"a":' * 5000, "syntax", "fail", "recursion"),
    ],
    ids=range(9),
)
def test_how_the_file_is_written(text, check_id, status, words):
    _, (finding,) = read_config(text.encode(), "ds_config.json")
    assert (finding.id, finding.status) == (f"config.{check_id}", status)
    assert words in finding.summary


def test_the_command(tmp_path, run_json):
    config = TRAINER | {"comet": {"api_kee": "hunter2hunter2"}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    options = ["--params", "7B", "--gpus", "2", "--device", "A770"]
    status, document = run_json("config", tmp_path / "ds.json", *options)
    assert (status, document["first_failure"]) == (1, "config.unknown-key")
    assert {"part": "weights", "size_gib": 6.5, "where": "device"} in document["memory"]
    assert "config.allocation" in [check["id"] for check in document["checks"]]
    assert "hunter2" not in json.dumps(document)
