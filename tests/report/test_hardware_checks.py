"""The layers from the PCI bus to SYCL. Each fault must be the report's only complaint."""

import errno
import grp
import os
import pwd
import shutil
from dataclasses import replace

import pytest

from ds_xpu.commands.children import Outcome
from ds_xpu.commands.findings import GIB
from ds_xpu.report.checks import judge
from tests.report.computer import ALCF, TORCH, check_of, complaints, rows_of, runtime_libraries
from tests.rigs.level_zero import A770, B60, MAX_1550, METEOR_LAKE

SMALL_BAR = 256 << 20


@pytest.mark.parametrize("cards", [[A770], [B60, B60], [A770, METEOR_LAKE], [METEOR_LAKE]])
def test_healthy_desktops_get_no_warning(computer, cards):
    computer.plug(*cards)
    assert complaints(computer.report()) == {}


def test_aurora_node_with_its_documented_settings_gets_no_warning(computer):
    computer.plug(*[MAX_1550] * 6)
    computer.set(**ALCF)
    report = computer.report()
    assert complaints(report) == {}
    assert "deepspeed --num_gpus=12" in report.headline
    assert rows_of(report, "devices")[11] == {
        "index": 11,
        "name": MAX_1550.name,
        "address": "0000:1d:00.0",
        "tiles": 1,
        "memory_gib": 64.0,
        "fp64": True,
        "hidden": None,
    }


def test_no_gpu_hides_all_that_follows_from_it(computer):
    computer.outcomes["torch"] = Outcome(TORCH | {"xpu_build": False, "devices": []})
    report = computer.report()
    assert complaints(report) == {"pci.devices": "fail"}
    assert "DS_XPU_HOST_DEVICES" in report.first_failure.fix
    assert check_of(report, "torch.compute").summary == "Waits on pci.devices."


@pytest.mark.parametrize(
    ("card", "check_id", "advice"),
    [
        (replace(B60, bar=SMALL_BAR), "pci.resizable-bar", "Above 4G"),
        (replace(B60, kernel_driver=None), "pci.driver", "modprobe xe"),
        (replace(B60, id=0xE220, kernel_driver=None), "pci.driver", "modprobe xe"),
        (replace(MAX_1550, id=0x0BD7, kernel_driver=None), "pci.driver", "modprobe i915"),
        (replace(A770, kernel_driver="vfio-pci"), "pci.driver", "vfio"),
        (replace(A770, kernel_driver="xe"), "pci.driver", "force_probe"),
        (B60, "level-zero.driver", "libze-intel-gpu1"),
    ],
)
def test_why_level_zero_finds_no_gpu(computer, card, check_id, advice):
    computer.plug(card)
    computer.level_zero_sees([])
    report = computer.report()
    assert complaints(report) == {check_id: "fail"}
    assert advice in report.first_failure.fix
    assert rows_of(report, "devices")[0]["hidden"]


@pytest.mark.parametrize(
    ("card", "check_id"),
    [
        (replace(A770, bar=SMALL_BAR), "pci.resizable-bar"),
        (replace(A770, kernel_driver="xe"), "pci.driver"),
    ],
)
def test_a_doubtful_card_that_works_is_only_a_warning(computer, card, check_id):
    computer.plug(card)
    assert complaints(computer.report()) == {check_id: "warn"}


def test_one_lost_card_of_two_does_not_stop_training(computer):
    computer.plug(B60, replace(B60, bar=SMALL_BAR))
    computer.level_zero_sees(computer.cards[:1])
    report = computer.report()
    assert complaints(report) == {"pci.resizable-bar": "warn"}
    assert [row["hidden"] for row in rows_of(report, "devices")] == [
        None,
        "Level Zero does not list it",
    ]


def test_a_working_integrated_gpu_does_not_excuse_a_lost_discrete_one(computer):
    computer.plug(replace(B60, bar=SMALL_BAR), METEOR_LAKE)
    computer.level_zero_sees([METEOR_LAKE])
    assert complaints(computer.report()) == {"pci.resizable-bar": "fail"}


def test_several_arc_cards_on_an_older_kernel_with_little_ram(computer):
    computer.plug(B60, B60)
    computer.ram = 32 * GIB
    computer.write("proc/sys/kernel/osrelease", "6.17.0-14-generic")
    assert complaints(computer.report()) == {"pci.peer-access": "warn", "host.memory": "warn"}
    computer.set(NEOReadDebugKeys=1, ForceZeDeviceCanAccessPerReturnValue=0)
    assert complaints(computer.report()) == {}


def test_container_without_the_device(computer):
    computer.plug(A770)
    computer.write(".dockerenv")
    shutil.rmtree(computer.root / "dev/dri")
    computer.level_zero_sees([])
    report = computer.report()
    assert complaints(report) == {"nodes.present": "fail"}
    assert "--device /dev/dri" in report.first_failure.fix


def test_container_without_by_path(computer):
    computer.plug(MAX_1550)
    computer.write(".dockerenv")
    shutil.rmtree(computer.root / "dev/dri/by-path")
    assert complaints(computer.report()) == {"nodes.by-path": "warn"}


def test_wsl_needs_dxg_and_no_pci_device(computer):
    computer.write("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2")
    computer.write(".dockerenv")
    report = computer.report()
    assert complaints(report) == {"nodes.present": "fail"}
    assert "--device /dev/dxg -v /usr/lib/wsl" in report.first_failure.fix

    computer.write("dev/dxg")
    computer.write("usr/lib/wsl/lib/libdxcore.so")
    computer.level_zero_sees([A770])
    assert complaints(computer.report()) == {}


def test_user_outside_the_group(computer):
    failure = computer.failure_as_nobody(grp.getgrnam("video").gr_gid)
    assert 'sudo usermod -aG video "$USER"' in failure.fix


def test_user_in_the_group_who_has_not_logged_in_again(computer):
    failure = computer.failure_as_nobody(pwd.getpwnam("nobody").pw_gid)
    assert "newgrp" in failure.fix


def test_container_user_without_the_numeric_group(computer):
    computer.write(".dockerenv")
    assert "--group-add 9931" in computer.failure_as_nobody(9931).fix


def test_cards_that_a_scheduler_withholds(computer):
    computer.plug(B60, B60)
    computer.level_zero_sees(computer.cards[:1])
    machine = computer.examine()
    withheld = PermissionError(errno.EPERM, "Operation not permitted")
    machine.node_errors[computer.cards[1].address] = withheld
    assert {check.status for check in judge(machine)} == {"ok", "skip"}

    computer.level_zero_sees([])
    machine = computer.examine()
    machine.node_errors.update(dict.fromkeys(machine.node_errors, withheld))
    (failure,) = [check for check in judge(machine) if check.status == "fail"]
    assert failure.id == "nodes.access" and "--gpus-per-node" in failure.fix


@pytest.mark.parametrize(
    ("library", "check_id", "package"),
    [
        ("libze_loader.so.1", "level-zero.loader", "libze1"),
        ("libze_intel_gpu.so.1", "level-zero.driver", "libze-intel-gpu1"),
    ],
)
def test_library_that_does_not_load(computer, library, check_id, package):
    computer.plug(A770)
    damaged = computer.write(f"lib/{library}", "truncated")
    computer.set(LD_LIBRARY_PATH=damaged.parent, ZE_ENABLE_ALT_DRIVERS=None)
    report = computer.report()
    assert complaints(report) == {check_id: "fail"}
    assert "file too short" in report.first_failure.summary
    assert f"sudo apt install {package}" in report.first_failure.fix


def test_fixes_use_the_systems_package_manager(computer):
    computer.plug(A770)
    computer.level_zero_sees([])
    computer.write("usr/bin/dnf")
    assert "sudo dnf install intel-level-zero-gpu" in computer.report().first_failure.fix


@pytest.mark.parametrize(("fault", "words"), [("crash", "Segmentation fault"), ("hang", "in 3 s")])
def test_driver_that_takes_the_probe_down(computer, fault, words):
    computer.plug(A770)
    computer.set(TEST_GPUS_FAULT=fault)
    report = computer.report(timeout=3)
    assert complaints(report) == {"level-zero.driver": "fail"}
    assert "starting the Level Zero driver" in report.first_failure.summary
    assert words in report.first_failure.summary


@pytest.mark.parametrize("fill", [0, 85], ids=["freed memory kept", "freed memory overwritten"])
def test_debians_loader_is_too_old_for_the_runtime_of_torch_2_13(computer, fill):
    """On that loader the adapters read freed memory, so whether they crash is down to the heap."""
    computer.plug(A770)
    computer.set(MALLOC_PERTURB_=fill)
    computer.use_runtime("2026.0")
    assert complaints(computer.report()) == {}

    computer.set(LD_LIBRARY_PATH=None)
    report = computer.report()
    assert complaints(report) == {"sycl.adapters": "fail"}
    assert "Upgrade the Level Zero loader" in report.first_failure.fix


def test_setvars_of_an_older_generation(computer):
    computer.plug(A770)
    computer.use_runtime("2026.0")
    innocent_path = os.environ["LD_LIBRARY_PATH"]
    computer.source_setvars("2025.3")
    report = computer.report()
    assert complaints(report) == {"env.library-path": "fail"}
    assert str(runtime_libraries("2025.3")) in report.first_failure.summary
    assert "undefined symbol: urDeviceWaitExp" in report.first_failure.summary
    assert report.first_failure.fix.endswith(f"\n  export LD_LIBRARY_PATH={innocent_path}")


def test_setvars_of_a_newer_generation_that_happens_to_load(computer):
    computer.plug(A770)
    computer.use_runtime("2025.3")
    computer.source_setvars("2026.0")
    assert complaints(computer.report()) == {"env.library-path": "warn"}


def test_a_library_path_that_shadows_nothing(computer):
    computer.plug(A770)
    computer.use_runtime("2026.0")
    computer.source_setvars("2025.3")
    computer.source_setvars("2026.0")
    assert check_of(computer.report(), "env.library-path").status == "ok"


def test_a_check_that_breaks_does_not_take_the_others_with_it(computer):
    computer.plug(A770)
    computer.write(f"sys/bus/pci/devices/{computer.cards[0].address}/resource", "unheard of")
    assert complaints(computer.report()) == {"report.check": "warn"}
