"""examples/train.py, and every config that ships beside it."""

import re

import pytest

from tests.rigs.launch import usable_ranks
from tests.rigs.tools import require_path
from tests.training.example_runs import CONFIGS, arguments, launch_examples, losses

SHIPPED = sorted(path.stem for path in CONFIGS.glob("*.json"))
OFFLOADING = [name for name in SHIPPED if name.endswith(("offload", "nvme"))]
ON_THE_DEVICE = [name for name in SHIPPED if name not in OFFLOADING]
TEXT = "Grüße from a short text.\nIt has three lines,\nand this is the last.\n"
TEXT_FILES = {
    "plain text": TEXT.encode(),
    "Windows text": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 text": TEXT.encode("utf-16"),
    "empty text": b"",
}


def twelve_steps_of(names):
    return {
        name: arguments(CONFIGS / f"{name}.json", name, steps=12, log_every=4) for name in names
    }


def check_training(result, fused):
    first, middle, last = result["losses"]
    assert first - 0.2 > middle > last
    assert any(name.startswith("partition_adam") for name in result["kernels"]) == fused


@pytest.fixture(scope="module")
def offloading_run(tmp_path_factory):
    require_path("/usr/include/libaio.h", "apt install libaio-dev")
    plan, folder = twelve_steps_of(OFFLOADING), tmp_path_factory.mktemp("offload with spaces")
    return launch_examples(plan, device="xpu", ranks=usable_ranks("xpu", 2), cwd=folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example with spaces")
    zero2, zero3 = CONFIGS / "zero2.json", CONFIGS / "zero3.json"
    plan = twelve_steps_of(ON_THE_DEVICE)
    for name, content in TEXT_FILES.items():
        (folder / name).write_bytes(content)
        plan[name] = arguments(zero2, f"{name}.out", steps=2, data=name)
    for config in (zero2, zero3):
        for half in ("first", "second"):
            plan[f"{config.stem} {half} half"] = arguments(
                config, f"{config.stem} halves", steps=6, log_every=2
            )
        plan[f"{config.stem} unbroken"] = arguments(
            config, f"{config.stem} unbroken", steps=12, log_every=2
        )
    plan |= {
        "missing text": arguments(zero2, "unused", data="nowhere.txt"),
        "missing config": arguments("nowhere.json", "unused"),
        "no steps": arguments(zero2, "unused", steps=0),
        "odd width": arguments(zero2, "unused", width=40),
        "few rows": arguments(zero2, "unused", vocab_size=100),
        "file for a folder": arguments(zero2, "plain text"),
        "another model": arguments(zero2, "zero2", width=16),
        "another stage": arguments(zero3, "zero2"),
    }
    return launch_examples(plan, device="xpu", ranks=usable_ranks("xpu", 2), cwd=folder)


@pytest.mark.parametrize("config", ON_THE_DEVICE)
def test_each_shipped_config_trains(run, config):
    check_training(run.scenario(config)[0], fused=True)


@pytest.mark.slow  # it builds DeepSpeed's host ops
@pytest.mark.parametrize("config", OFFLOADING)
def test_each_offloading_config_trains(offloading_run, config):
    # State in RAM is stepped on the card. State on NVMe takes DeepSpeed's own step.
    check_training(offloading_run.scenario(config)[0], fused=config.endswith("offload"))


def test_only_rank_0_reports_progress(run):
    first, *others = (result["printed"] for result in run.scenario("zero2"))
    assert re.search(r"with ZeRO-2 on \d x xpu", first)
    assert re.findall(r"step (\d+)/12  loss \d\.\d+  [\d,]+ tokens/s", first) == ["4", "8", "12"]
    assert not any("tokens/s" in printed for printed in others)


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_a_resumed_run_equals_an_unbroken_one(run, config):
    halves = losses(run, f"{config} first half") + losses(run, f"{config} second half")
    assert halves == pytest.approx(losses(run, f"{config} unbroken"), rel=1e-4)


def test_a_bom_and_windows_line_ends_change_nothing(run):
    assert losses(run, "Windows text") == losses(run, "plain text")
    assert losses(run, "plain text") != losses(run, "zero2 unbroken")[:2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("UTF-16 text", "Cannot train on UTF-16 text: 'utf-8' codec"),
        ("empty text", "it has 0 bytes, and one sample takes 17"),
        ("missing text", "Cannot train on nowhere.txt"),
        ("missing config", "there is no file nowhere.json"),
        ("no steps", "--steps: must be at least 1"),
        ("odd width", "--width must be a multiple of 16"),
        ("few rows", "--vocab_size must be at least 256"),
        ("file for a folder", "Cannot keep checkpoints in plain text"),
        ("another model", "Cannot resume from zero2"),
        ("another stage", "Cannot resume from zero2"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(run, mistake, message):
    assert message in run.scenario(mistake)[0]["refusal"]
