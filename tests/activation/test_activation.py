import json
import subprocess
import sys
from pathlib import Path

import pytest

from ds_xpu.activation import Choice, choose
from tests.cluster import sysfs
from tests.rigs.launch import DEVICE_CHOICES, environment, launch, real_xpus

JOB = Path(__file__).parent / "jobs/import_deepspeed.py"
WARNED = {"_DS_XPU_WARNED_UNSEEN_GPU": "1"}

# Variables, and the accelerator that they lead to.
WITH_XPUS = {
    "plain": ({}, "XpuAccelerator"),
    "host": ({"DS_XPU_HOST_DEVICES": "2", "DS_ACCELERATOR": "xpu"}, "HostAccelerator"),
    "disabled": ({"DS_XPU_DISABLE": "1", "DS_XPU_HOST_DEVICES": "2"}, "XPU_Accelerator"),
    "another": ({"DS_ACCELERATOR": "cpu", "DS_XPU_HOST_DEVICES": "2"}, "CPU_Accelerator"),
}
MALFORMED = {
    "DS_XPU_HOST_DEVICES": "two",
    "DS_XPU_DISABLE": "maybe",
    "ZE_AFFINITY_MASK": "0-3",
    "ONEAPI_DEVICE_SELECTOR": "level_zero:gpu:2",
}


def outcomes(folder, cases, **options):
    sysfs.add_device(folder, "0000:03:00.0", sysfs.A770)
    return launch(JOB, json.dumps(cases), folder, launcher="python", **options).results[0]


@pytest.fixture(scope="module")
def with_xpus(tmp_path_factory):
    cases = {name: variables for name, (variables, _) in WITH_XPUS.items()}
    cases |= {name: {name: text} for name, text in MALFORMED.items()}
    return outcomes(tmp_path_factory.mktemp("sysfs"), cases, device="simulated")


@pytest.fixture(scope="module")
def with_unseen_card(tmp_path_factory):
    if real_xpus():
        pytest.skip("torch sees this machine's XPUs")
    cases = {"first": {}, "child": WARNED, "cuda": {"CUDA": "1"}}
    return outcomes(tmp_path_factory.mktemp("sysfs"), cases, env={"DS_XPU_HOST_DEVICES": "0"})


@pytest.mark.parametrize("case", WITH_XPUS)
def test_the_accelerator_is_in_place_before_deepspeed_binds_its_ops(with_xpus, case):
    outcome, accelerator = with_xpus[case], WITH_XPUS[case][1]
    assert outcome["accelerator"] == accelerator
    assert outcome["adam_from"] == ("deepspeed" if "_" in accelerator else "ds_xpu")
    assert outcome["warnings"] == []


def test_zero_takes_our_adamw_on_any_accelerator_unless_we_are_disabled(with_xpus):
    assert with_xpus["plain"]["zero_takes_adamw"] == [True, True]
    assert with_xpus["another"]["zero_takes_adamw"] == [False, True]
    assert with_xpus["disabled"]["zero_takes_adamw"] == [False, False]


def test_when_disabled_nothing_but_the_hook_loads_and_no_variable_is_read():
    script = "import sys, accelerate, deepspeed.launcher.runner; print(*sys.modules)"
    variables = environment("stock") | {"DS_XPU_HOST_DEVICES": "two", "DS_XPU_FUSED_STEP": "maybe"}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    ours = {name for name in loaded.split() if name.startswith("ds_xpu")}
    assert ours == {"ds_xpu", "ds_xpu.hook", "ds_xpu.settings"}


def test_a_process_can_still_fork_after_importing_deepspeed(with_xpus):
    assert not with_xpus["plain"]["started_xpu"]


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_variable_is_named(with_xpus, name):
    assert f"{name}={MALFORMED[name]!r}" in with_xpus[name]["error"]


def test_a_card_that_torch_cannot_see_gets_one_warning_a_job(with_unseen_card):
    first = with_unseen_card["first"]
    assert (first["accelerator"], first["adam_from"]) == ("CPU_Accelerator", "deepspeed")
    (warning,) = first["warnings"]
    assert "Arc A770" in warning
    assert "ds_xpu_report" in warning
    assert first["marks"] == WARNED
    assert with_unseen_card["child"]["warnings"] == []


def test_there_is_no_warning_beside_another_accelerator(with_unseen_card):
    assert with_unseen_card["cuda"]["warnings"] == []


def test_the_choice_comes_with_its_reason(monkeypatch):
    for name in DEVICE_CHOICES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DS_XPU_HOST_DEVICES", " 3 ")
    assert choose() == Choice("host", "DS_XPU_HOST_DEVICES=3 asks for host devices")


def test_ranks_of_other_accelerators_keep_their_environment():
    script = (
        "import os; before = dict(os.environ); import torch; print(*os.environ.keys() - before)"
    )
    mpi = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}

    def added(device):
        variables = environment(device) | mpi
        return subprocess.check_output([sys.executable, "-c", script], env=variables).split()

    assert b"CCL_LOCAL_RANK" in added("host")
    assert not {b"CCL_LOCAL_RANK", b"RANK"} & set(added("stock"))
