import copy
import dataclasses
import json
from types import SimpleNamespace

import pytest

from ds_xpu.commands.findings import GIB, Check
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.job import device as card
from ds_xpu.planner.config.source import read_config
from tests.report.peaks import as_in_a_probe  # noqa: F401
from tests.rigs.tools import REPO

MICRO = "train_micro_batch_size_per_gpu"
BASE = {MICRO: 2, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}
FP8 = {"enabled": True, "module_name_patterns": ["*"]}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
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


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """A trial forks, which is for a fresh process: see test_config_trial.py."""
    passed = Check("config.trial", "ok", "")
    monkeypatch.setattr("ds_xpu.planner.config.judge.try_config", lambda *_: passed)


def judged(config, **job):
    from ds_xpu.planner.config.judge import judge

    verdict = judge(config, Job(**job))
    return [check for check in verdict.checks if check.status in ("warn", "fail")], verdict.memory


def zero(**settings):
    return {"zero_optimization": settings}


def experts(**settings):
    return {"expert_parallel": {"enabled": True, **settings}}


@pytest.mark.parametrize("path", sorted(REPO.glob("examples/configs/*.json")), ids=lambda p: p.name)
def test_example_configs_are_clean(path):
    config, checks = read_config(path.read_bytes(), path.name)
    assert checks + judged(config, gpus=8, nodes=2)[0] == []


def test_trainers_auto_values_are_allowed():
    assert judged(TRAINER, gpus=3)[0] == []


@pytest.mark.parametrize(
    ("change", "check_id", "status", "words"),
    [
        ({"zero_optimisation": {"stage": 2}}, "unknown-key", "warn", "mean zero_optimization?"),
        (zero(stage=2, overlap_com=True), "unknown-key", "fail", "zero_optimization.overlap_comm?"),
        (zero(Stage=2), "unknown-key", "fail", "zero_optimization.stage?"),
        (zero(stage=3, offload_param={"devise": "cpu"}), "unknown-key", "fail", "param.device?"),
        ({"overlap_comm": True}, "unknown-key", "warn", "zero_optimization.overlap_comm?"),
        (zero(gradient_clipping=1), "unknown-key", "fail", "mean gradient_clipping?"),
        ({"aio": {"que_depth": 8}}, "unknown-key", "warn", "silently ignores"),
        ({"optimizer": {"type": "Adam", "params": {"beta": 1}}}, "unknown-key", "fail", "betas?"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "unknown-key", "warn", "optimizer.params.lr?"),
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
        ({"optimizer": {"type": "FusedAdam"}}, "value", "fail", "mean Adam?"),
        ({"optimizer": {"type": "OneBitAdam"}}, "value", "fail", "Use Adam,"),
        ({"optimizer": {"type": "onebitlamb"}}, "value", "fail", "Use Lamb,"),
        ({"scheduler": {"type": "WarmupLR"}}, "value", "fail", "needs scheduler.params,"),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {}}}, "value", "fail", "total_num_st"),
        ({"scheduler": {"type": "StepLR", "params": {}}}, "value", "fail", "params.step_size"),
        (zero(stage=2, _comment="why"), "unknown-key", "fail", "refuses"),
        ({"communication_data_type": "fp8"}, "parser", "fail", "Change communication_data_type"),
        ({"gradient_clipping": "auto"}, "trainer", "warn", "lacks zero_optimization"),
        ({"scheduler": {"type": "warmuplr"}}, "value", "fail", "WarmupLR?"),
        (zero(stage=4), "parser", "fail", "zero_optimization.stage"),
        ({"fp16": {"enabled": True}}, "parser", "fail", "simultaneously"),
        ({MICRO: None}, "batch", "fail", f"needs {MICRO}"),
        ({MICRO: 0}, "batch", "fail", "above 0"),
        ({"train_batch_size": 12}, "batch", "fail", "not a multiple of"),
        ({"train_batch_size": 32, "gradient_accumulation_steps": 2}, "batch", "fail", "4 devices"),
        (zero(stage=3, offload_param={"device": "nvme"}), "conflict", "fail", "nvme_path"),
        (zero(stage=3, zero_hpz_partition_size=3), "conflict", "fail", "does not divide"),
        ({"aio": {"use_gds": True}}, "ops", "fail", "async_io"),
        ({"compile": {"deepcompile": True}}, "ops", "fail", "engine.compile()"),
        ({"deterministic_mode": True}, "ops", "fail", "use_deterministic_algorithms"),
        (experts(async_split_plan=True), "ops", "fail", "NVIDIA GPUs. Use false"),
        (experts(combine_impl="fused_weighted_sum"), "ops", "fail", 'Use "weighted_sum"'),
        (experts(row_weighting_impl="fused"), "ops", "fail", 'Use "eager"'),
        (experts(comm_backend="deepep"), "ops", "fail", 'Use "comm"'),
        ({"quantization": {"subchannel": {"enabled": True}}}, "ops", "warn", "train in bf16"),
        ({"quantization": {"subchannel": {"int8": {"enabled": True}}}}, "ops", "warn", "in bf16"),
        ({"quantization": {"torchao": {"fp8": FP8}}}, "ops", "fail", "train in bf16"),
        ({"quantization": {"subchannel": {"enable": True}}}, "parser", "fail", "subchannel.enable"),
        ({"tensor_parallel": {"vocab_parallel_ce_backend": "liger"}}, "ops", "warn", '"torch"'),
        (zero(stage=3, reflow={}, **OFFLOAD), "ops", "warn", "DS_XPU_BIND_CPUS"),
        ({"comet": {"enabled": True}}, "ops", "warn", "pip install comet_ml"),
        (
            zero(stage=3, zero_quantized_gradients=True, reduce_scatter=False),
            "no-effect",
            "warn",
            "reduce_scatter is off",
        ),
        (zero(stage=0, zero_quantized_weights=True), "no-effect", "warn", "without ZeRO"),
        (zero(stage=2, offload_param={"device": "cpu"}), "no-effect", "warn", "offload_param"),
    ],
)
def test_one_fault_gives_one_finding(change, check_id, status, words):
    (finding,), _ = judged(BASE | change, gpus=4)
    assert (finding.id, finding.status) == (f"config.{check_id}", status)
    assert words in f"{finding.summary} {finding.fix}"


@pytest.mark.parametrize("key", ["_comment", "// why", "#", "comment", "$schema"])
def test_a_comment_is_no_finding(key):
    assert judged(BASE | {key: "a note", "aio": {key: "another"}})[0] == []


def test_offloading_the_scripts_own_optimizer_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    (finding,), _ = judged({MICRO: 1} | zero(stage=2, **OFFLOAD))
    assert finding.id == "config.ops" and "cpu_adam" in finding.summary


def test_auto_is_filled_as_trainer_fills_it(tmp_path):
    from transformers import TrainingArguments
    from transformers.integrations import deepspeed

    from ds_xpu.planner.config.trainer import fill_auto

    warmup = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    config = copy.deepcopy(TRAINER)
    config["scheduler"]["params"] |= warmup
    config["optimizer"]["params"]["weight_decay"] = "auto"
    config["zero_optimization"]["stage3_param_persistence_threshold"] = "auto"
    theirs = deepspeed.HfTrainerDeepSpeedConfig(config)
    deepspeed.unset_hf_deepspeed_config()
    defaults = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
    chosen = {"bf16": True, "world_size": 1, "per_device_train_batch_size": 1}
    arguments = SimpleNamespace(**defaults | chosen, get_warmup_steps=lambda _: 0)
    theirs.trainer_config_process(arguments)
    theirs.trainer_config_finalize(arguments, SimpleNamespace(config=Hidden), 1000)
    assert fill_auto(config, Hidden.hidden_size) | {"train_batch_size": 1} == theirs.config


class Hidden:
    hidden_size = 768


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


@pytest.mark.parametrize(
    ("settings", "billions", "gpus", "device", "expected"),
    [
        ({"stage": 2}, 7, 4, "b60", [("config.memory", "fail")]),
        ({"stage": 3}, 7, 4, "b60", [("config.memory", "fail")]),
        ({"stage": 3, "sub_group_size": 1e8}, 7, 6, "b60", [("config.memory", "warn")]),
        ({"stage": 3}, 7, 4, "max1100", []),
        ({"stage": 2, **OFFLOAD}, 2, 1, "b580", []),
        # DeepSpeed clones a rank's weights on the device before it moves them to the host.
        ({"stage": 2, **OFFLOAD}, 3, 1, "b580", [("config.memory", "warn")]),
        ({"stage": 2, **OFFLOAD}, 3, 1, "a770", [("config.allocation", "warn")]),
        ({"stage": 2, **OFFLOAD}, 2, 1, "a770", []),
        ({"stage": 3, **OFFLOAD}, 3, 2, "a770", []),
        ({"stage": 2, "reduce_bucket_size": 3e9}, 1, 4, "a770", [("config.allocation", "warn")]),
    ],
)
def test_fit(settings, billions, gpus, device, expected):
    findings, _ = judged(
        BASE | zero(**settings), params=billions * 10**9, gpus=gpus, device=card(device)
    )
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
        ('{"a": 1 /* why', "syntax", "fail", "never closed"),
        ('{"a": 1}\n/* why', "syntax", "fail", "never closed"),
        ('{\n"stage": ZERO_STAGE\n}', "syntax", "fail", "line 2: ZERO_STAGE is a placeholder"),
        ('{"lr": ${lr}, "b": 1}', "syntax", "fail", "${lr} is a placeholder"),
        ('{"a": "b: $C" // d: E_F\n}', "strict-json", "warn", "line 1"),
        ("[1]", "syntax", "fail", "no object"),
        ("", "syntax", "fail", "no object"),
        ('{"a":' * 5000, "syntax", "fail", "recursion"),
    ],
    ids=range(14),
)
def test_how_the_file_is_written(text, check_id, status, words):
    _, (finding,) = read_config(text.encode(), "ds_config.json")
    assert (finding.id, finding.status) == (f"config.{check_id}", status)
    assert words in finding.summary


@pytest.mark.parametrize("character", ["\u2028", "\u2029", "\x85"])
def test_only_real_line_ends_end_a_line(character):
    text = f'{{"a": "b{character}c"}}'
    assert read_config(text.encode(), "ds_config.json") == ({"a": f"b{character}c"}, [])


def test_the_steps_temporaries_count(monkeypatch):
    monkeypatch.setenv("DS_XPU_FUSED_STEP", "0")
    findings, _ = judged(BASE | zero(stage=2), params=1_100_000_000, gpus=2, device=card("b580"))
    assert [(finding.id, finding.status) for finding in findings] == [("config.memory", "fail")]


@pytest.mark.parametrize(
    ("host_gib", "nodes", "fits"), [(512, 1, False), (2048, 1, True), (512, 4, True)]
)
def test_offloading_needs_room_on_the_host(host_gib, nodes, fits):
    config = BASE | zero(stage=3, offload_param={"device": "cpu"}, **OFFLOAD)
    job = {"gpus": 4, "nodes": nodes, "device": card("max1100"), "host_ram": host_gib * GIB}
    findings, _ = judged(config, params=70 * 10**9, **job)
    assert [(each.id, each.status) for each in findings] == [("config.host-memory", "fail")][fits:]


def test_the_command(tmp_path, run_json):
    config = TRAINER | {"comet": {"api_kee": "hunter2hunter2"}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    options = ["--params", "7B", "--gpus", "2", "--device", "A770"]
    status, document = run_json("config", tmp_path / "ds.json", *options)
    assert (status, document["first_failure"]) == (1, "config.unknown-key")
    assert {"part": "weights", "size_gib": 6.5, "where": "device"} in document["memory"]
    assert "config.allocation" in [check["id"] for check in document["checks"]]
    assert "hunter2" not in json.dumps(document)
