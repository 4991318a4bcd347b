"""Trainer and Accelerate, under each real launcher."""

from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import BIN, LOOPBACK, free_port, launch

pytestmark = pytest.mark.slow

JOB = Path(__file__).parent / "jobs" / "hugging_face.py"
SAMPLES = 16
TRAINING = ["accelerate", "accelerate_zero2", "trainer", "trainer_zero2"]
CHILD = "child_of_a_rank"
# The bare loops come first, as they would in a script that never imports Trainer.
LAUNCHES = {
    ("xpu", "deepspeed"): [*TRAINING, "trainer_zero3", "trainer_adamw"],
    ("xpu", "torchrun"): TRAINING,
    ("xpu", "accelerate --multi_gpu"): TRAINING,
    ("host", "deepspeed"): [
        *TRAINING,
        "trainer_zero3",
        "trainer_adamw",
        "trainer_zero_alone",
        CHILD,
    ],
    ("host", "torchrun"): [
        "accelerate",
        "accelerate_zero_dropped",
        "trainer",
        "trainer_zero2",
        "trainer_alone",
    ],
    ("host", "accelerate --use_deepspeed --zero_stage=2"): ["accelerate_zero2", "trainer_zero2"],
}
REFUSALS = {
    "trainer_alone": "pass use_cpu=True",
    "trainer_zero_alone": "pass use_cpu=True",
    "accelerate_zero_dropped": "ignores the DeepSpeed config",
}
CASES = [
    (*key, scenario)
    for key, scenarios in LAUNCHES.items()
    for scenario in scenarios
    if scenario != CHILD
]


@cache
def run(device, launcher):
    scenarios = LAUNCHES[device, launcher]
    if not launcher.startswith("accelerate"):
        return launch(JOB, *scenarios, device=device, launcher=launcher, check=False)
    flags = [f"--main_process_ip={LOOPBACK}", f"--main_process_port={free_port()}"]
    words = ["launch", *launcher.split()[1:], "--num_processes=2", *flags, JOB, *scenarios]
    return launch(BIN / "accelerate", *words, device=device, launcher="python", check=False)


@pytest.mark.parametrize(
    ("device", "launcher", "scenario"), [case for case in CASES if case[2] not in REFUSALS]
)
def test_every_device_trains_on_its_own_samples_in_bf16(device, launcher, scenario):
    first, second = ranks = run(device, launcher).scenario(scenario)

    one_epoch = first["samples"][: SAMPLES // 2] + second["samples"][: SAMPLES // 2]
    assert sorted(one_epoch) == list(range(SAMPLES))
    stage = int(scenario[-1]) if "zero" in scenario else None
    for index, rank in enumerate(ranks):
        place = f"xpu:{index}" if device == "xpu" else "cpu"
        assert rank["outputs"] == [f"{place} torch.bfloat16"]
        assert rank["wrapper"] == ("DeepSpeedEngine" if stage else "DistributedDataParallel")
        assert rank["stage"] == stage
        assert rank["losses"][-1] < 0.8 * rank["losses"][0]
    assert first["weights"] == second["weights"]


@pytest.mark.parametrize("device", ["xpu", "host"])
@pytest.mark.parametrize(
    ("scenario", "kernels"),
    [
        ("trainer_adamw", ["adam_bf16_stochastic"]),
        (
            "trainer_zero2",
            ["checksum_words", "partition_adam_fp32_bf16", "square_sums_bf16", "square_sums_total"],
        ),
    ],
)
def test_trainer_steps_on_the_sycl_kernel(device, scenario, kernels):
    for rank in run(device, "deepspeed").scenario(scenario):
        assert rank["kernels"] == kernels


@pytest.mark.parametrize(
    ("device", "launcher", "scenario"), [case for case in CASES if case[2] in REFUSALS]
)
def test_host_ranks_stop_rather_than_train_wrongly(device, launcher, scenario):
    for message in run(device, launcher).scenario(scenario):
        assert REFUSALS[scenario] in message


def test_a_host_ranks_child_does_not_join_the_process_group():
    assert run("host", "deepspeed").scenario(CHILD)[0] == "False"
