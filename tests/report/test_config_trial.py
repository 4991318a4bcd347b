import json
from pathlib import Path

import pytest

from tests.report.test_config import BASE, MICRO, OFFLOAD, TRAINER, zero
from tests.rigs.launch import launch
from tests.rigs.tools import REPO


def optimizer(name, **params):
    return {"optimizer": {"type": name, "params": params}}


def scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


FP32 = {"bf16": {"enabled": False}}
FP16 = FP32 | {"fp16": {"enabled": True, "initial_scale_power": 32}}
FP16_MASTERS = {"enabled": True, "fp16_master_weights_and_grads": True}
# The change to BASE, the failure's id, and words of its fix.
FAULTS = {
    "lr": (FP32 | optimizer("AdamW", lr="0,001"), "trial", 'Change optimizer.params.lr ("0,001")'),
    "lr-fp16": (
        FP16 | optimizer("Adam", lr=[1]) | zero(stage=1),
        "trial",
        "Change optimizer.params.lr",
    ),
    "betas": (
        optimizer("AdamW", betas=["0,9", "0,999"]),
        "trial",
        "Change optimizer.params.betas",
    ),
    "host-eps": (
        optimizer("Adam", eps="small") | zero(stage=2, **OFFLOAD),
        "conflict",
        "params.eps",
    ),
    "amsgrad": (optimizer("AdamW", amsgrad=True), "conflict", "Change optimizer.params.amsgrad"),
    "mode": (optimizer("Adam", adamw_mode=True), "conflict", "Change optimizer.params.adamw_mode"),
    "muon": (optimizer("Muon") | zero(stage=3), "conflict", "reduce_scatter to false"),
    "lamb": (
        optimizer("Lamb") | zero(stage=1),
        "conflict",
        "zero_allow_untested_optimizer to true",
    ),
    "warmup": (scheduler("WarmupLR", warmup_num_steps=0.1), "conflict", "params.warmup_num_steps"),
    "prescale": (zero(stage=2) | {"prescale_gradients": True}, "conflict", "Change prescale_grad"),
    "print": ({"steps_per_print": 0}, "trial", "Change steps_per_print (0)."),
    "print-auto": (zero(stage=0) | {"steps_per_print": "auto"}, "trial", "Change steps_per_print"),
    "masters": (FP16 | {"fp16": FP16_MASTERS} | zero(stage=2), "conflict", "Change fp16.fp16_mas"),
    "sums": ({"data_types": {"grad_accum_dtype": "fp32"}}, "conflict", "Change data_types.grad_a"),
    "8-bit-offload": (
        optimizer("AdamW8bit") | zero(stage=2, reduce_scatter=False, **OFFLOAD),
        "conflict",
        "AdamW8bit",
    ),
    "legacy": (zero(stage=1, legacy_stage1=True), "conflict", "Change zero_optimization.legacy_s"),
}
SOUND = {path.name: json.loads(path.read_text()) for path in REPO.glob("examples/configs/*.json")}
SOUND |= {
    "trainer": TRAINER,
    "own-optimizer": {MICRO: 1} | zero(stage=2, **OFFLOAD),
    "8-bit": BASE | optimizer("adamw8bit", lr=1e-4) | zero(stage=2),
    "muon-2": BASE | optimizer("Muon") | zero(stage=2, reduce_scatter=False),
    "huge-batch": BASE | {MICRO: 10**6, "gradient_accumulation_steps": 10**6},
    "huge-bucket": BASE | zero(stage=2, reduce_bucket_size=1e13),
    "hybrid": BASE | zero(stage=3) | {"hybrid_engine": {"enabled": True}},
}


def writing_to(folder):
    nvme = {"device": "nvme", "nvme_path": folder}
    return (
        BASE
        | zero(stage=3, offload_optimizer=nvme, offload_param=nvme)
        | {"csv_monitor": {"enabled": True, "output_path": folder}}
        | {"flops_profiler": {"enabled": True, "output_file": f"{folder}/flops.txt"}}
        | {"autotuning": {"enabled": True, "results_dir": folder, "exps_dir": folder}}
        | {"wandb": {"enabled": True}, "tensorboard": {"enabled": True, "output_path": folder}}
    )


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("users")


@pytest.fixture(scope="module")
def verdict(tmp_path_factory, users_folder):
    configs = {name: BASE | change for name, (change, _, _) in FAULTS.items()} | SOUND
    configs["writes"] = writing_to(str(users_folder))
    path = tmp_path_factory.mktemp("trials") / "cases.json"
    path.write_text(json.dumps({name: {"config": c, "job": {}} for name, c in configs.items()}))
    script = Path(__file__).with_name("jobs") / "judge_configs.py"
    run = launch(script, path, ranks=1, launcher="python", cwd=users_folder)
    return lambda name: run.scenario(name)[0]


def failures(verdict):
    return [check for check in verdict["checks"] if check["status"] == "fail"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_failure_names_the_key_to_change(verdict, name):
    _, check_id, words = FAULTS[name]
    (failure,) = failures(verdict(name))
    assert failure["id"] == f"config.{check_id}"
    assert words in failure["fix"] and " or " not in failure["fix"]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_config_passes_and_touches_nothing(verdict, name):
    statuses = {check["id"]: check["status"] for check in verdict(name)["checks"]}
    assert (failures(verdict(name)), statuses["config.trial"]) == ([], "ok")
    assert verdict(name)["touched"] == ""


def test_what_would_write_or_connect_is_left_untried_and_named(verdict, users_folder):
    (trial,) = [check for check in verdict("writes")["checks"] if check["id"] == "config.trial"]
    assert trial["status"] == "ok"
    for untried in ("wandb", "csv_monitor", "autotuning", "output_file", "NVMe", "more ranks"):
        assert untried in trial["summary"]
    assert (verdict("writes")["touched"], list(users_folder.iterdir())) == ("", [])
