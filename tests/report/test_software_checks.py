"""The layers from torch up, and the variables."""

import os
import tempfile
from dataclasses import replace

import pytest

from ds_xpu.commands.children import Outcome, Probe, run_probe
from ds_xpu.report.checks import compilers
from tests.report.computer import TORCH, check_of, complaints, rows_of
from tests.rigs import gpu_driver
from tests.rigs.level_zero import A770, B60, MAX_1550, METEOR_LAKE
from tests.rigs.tools import TOOLS, require_path

PANTHER_LAKE = replace(METEOR_LAKE, id=0xB080, kernel_driver="xe")
NO_ENGINE = "a matmul on xpu:0 failed: RuntimeError: could not create an engine"


def hidden_reasons(report):
    return [row["hidden"] for row in rows_of(report, "devices")]


def test_mask_and_selector_each_answer_for_what_they_hide(computer):
    computer.plug(MAX_1550, MAX_1550)
    computer.set(ZE_AFFINITY_MASK="3,1,2", ONEAPI_DEVICE_SELECTOR="level_zero:0,2")
    report = computer.report()
    assert complaints(report) == {}
    assert hidden_reasons(report) == [
        "by ZE_AFFINITY_MASK",
        None,
        "by ONEAPI_DEVICE_SELECTOR",
        None,
    ]
    assert [row["index"] for row in rows_of(report, "devices")] == [None, 0, None, 1]


def report_on_intels_driver(computer, gpu, *cards):
    computer.plug(*cards)
    computer.use_runtime("2026.0")
    with gpu_driver.driver(gpu, len(cards), cards[0].tiles) as variables:
        computer.set(**variables)
        return computer.report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "card"),
    [("Max", MAX_1550), ("Arc A", A770), ("Battlemage", B60), ("Panther Lake", PANTHER_LAKE)],
)
def test_intels_driver_passes(computer, gpu, card):
    report = report_on_intels_driver(computer, gpu, card)
    assert complaints(report) == {}
    assert [row["fp64"] for row in rows_of(report, "devices")] == [card.fp64] * card.tiles


@pytest.mark.slow
def test_composite_mask_of_one_tile(computer):
    computer.set(ZE_FLAT_DEVICE_HIERARCHY="COMPOSITE", ZE_AFFINITY_MASK="0.1,1")
    report = report_on_intels_driver(computer, "Max", MAX_1550, MAX_1550, MAX_1550)
    assert complaints(report) == {}
    rows = rows_of(report, "devices")
    assert [(row["tiles"], row["index"]) for row in rows] == [(1, 0), (2, 1), (2, None)]
    assert rows[1]["memory_gib"] == rows[2]["memory_gib"] >= rows[0]["memory_gib"] > 0


def test_integrated_gpu_is_listed_as_hidden(computer):
    computer.plug(A770, METEOR_LAKE)
    report = computer.report()
    assert hidden_reasons(report) == [None, "integrated, beside a discrete GPU"]
    assert rows_of(report, "devices")[0]["fp64"] is False


@pytest.mark.parametrize(
    ("variable", "value", "check_id", "status", "words"),
    [
        ("ZE_AFFINITY_MASK", "0.0", "env.affinity-mask", "fail", "HIERARCHY=COMPOSITE"),
        ("ZE_AFFINITY_MASK", "7", "env.affinity-mask", "fail", "from 0 to 2"),
        ("ZE_AFFINITY_MASK", "0,7", "env.affinity-mask", "warn", "no device is 7"),
        ("ZE_AFFINITY_MASK", "0,1,", "env.affinity-mask", "ok", "leaves 2 of 3"),
        ("ZE_AFFINITY_MASK", "all", "env.affinity-mask", "fail", "not a device number"),
        ("ZE_AFFINITY_MASK", "2", "env.affinity-mask", "fail", "only the integrated"),
        ("ZE_FLAT_DEVICE_HIERARCHY", "flat", "env.affinity-mask", "fail", "in capitals"),
        (
            "ONEAPI_DEVICE_SELECTOR",
            "level_zero:gpu:2",
            "env.device-selector",
            "fail",
            "cannot read",
        ),
        ("ONEAPI_DEVICE_SELECTOR", "opencl:gpu", "env.device-selector", "fail", "no Level Zero"),
        ("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1", "env.device-order", "fail", "integrated GPU"),
        ("DS_XPU_HOST_DEVICES", "four", "env.settings", "fail", "unset DS_XPU_HOST_DEVICES"),
        ("DS_XPU_BIND_CPUS", "maybe", "env.settings", "fail", "unset DS_XPU_BIND_CPUS"),
        ("SYCL_CACHE_PERSISTENT", "1", "env.sycl-cache", "warn", "unset SYCL_CACHE_PERSISTENT"),
        ("OCL_ICD_VENDORS", "/nowhere", "env.opencl-icd", "warn", "unset OCL_ICD_VENDORS"),
        ("CCL_WORKER_AFFINITY", "2-5", "env.oneccl", "warn", "CPU 4"),
        ("CCL_WORKER_AFFINITY", "auto", "env.oneccl", "ok", ""),
        ("FI_PROVIDER_PATH", "/nowhere", "env.oneccl", "warn", "no libfabric provider"),
        ("CCL_KVS_IFACE", "nonesuch0", "env.oneccl", "warn", "no network interface"),
        ("CCL_KVS_IFACE", "lo", "env.oneccl", "ok", ""),
        ("DS_XPU_CACHE", "/dev/null/cache", "compiler.cache", "warn", "export DS_XPU_CACHE"),
    ],
)
def test_variable(computer, variable, value, check_id, status, words):
    computer.plug(MAX_1550, METEOR_LAKE)
    computer.set(**{variable: value})
    report = computer.report()
    assert complaints(report) == ({} if status == "ok" else {check_id: status})
    check = check_of(report, check_id)
    assert words in check.summary + check.fix


@pytest.mark.parametrize(("wanted", "status"), [("tcp;ofi_rxm", "ok"), ("psm3", "warn")])
def test_fabric_provider(computer, wanted, status):
    provider = computer.write("libfabric/libtcp-fi.so")
    computer.set(FI_PROVIDER_PATH=provider.parent, FI_PROVIDER=wanted)
    assert check_of(computer.report(), "env.oneccl").status == status


def test_long_tmpdir(computer, monkeypatch):
    computer.plug(A770)
    monkeypatch.setattr(tempfile, "tempdir", str(computer.write(f"{'pbs' * 25}/file").parent))
    assert complaints(computer.report()) == {"env.tmpdir": "warn"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ZE_AFFINITY_MASK": "1,2"}, {}),
        ({"ZE_AFFINITY_MASK": "4"}, {"env.affinity-mask": "fail"}),
        ({"ONEAPI_DEVICE_SELECTOR": "opencl:cpu"}, {}),
        ({"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu"}, {"env.device-selector": "warn"}),
        ({"OCL_ICD_FILENAMES": "/nowhere.so"}, {"env.opencl-icd": "warn"}),
    ],
)
def test_host_devices(computer, variables, expected):
    computer.set(DS_XPU_HOST_DEVICES=4, OCL_ICD_VENDORS=None, LD_LIBRARY_PATH=None, **variables)
    computer.outcomes["torch"] = Outcome(TORCH | {"xpu_build": False, "computed_on": ["cpu"]})
    chosen = {"imported": True, "class": "", "ours": True, "kind": "host", "count": 2}
    computer.outcomes["deepspeed"] = Outcome(chosen | {"backend": "gloo", "reason": ""})
    assert complaints(computer.report()) == expected


def test_xpu_build_replaced_by_the_cpu_build(computer):
    computer.plug(A770)
    computer.outcomes["torch"] = Outcome(TORCH | {"xpu_build": False, "devices": []})
    report = computer.report()
    assert complaints(report) == {"torch.build": "fail"}
    assert "download.pytorch.org/whl/xpu" in report.first_failure.fix


def test_runtime_that_is_not_the_one_torch_pins(computer):
    computer.plug(A770)
    computer.install("torch", "2.12.0+xpu", "intel-sycl-rt==2025.3.2", "filelock")
    report = computer.report()
    assert complaints(report) == {"torch.build": "warn"}
    assert "pip install 'intel-sycl-rt==2025.3.2'" in check_of(report, "torch.build").fix


def test_engine_error_is_laid_on_a_hidden_opencl_driver(computer):
    computer.plug(A770)
    computer.set(OCL_ICD_VENDORS=computer.root)
    computer.torch_fails(NO_ENGINE)
    report = computer.report()
    assert complaints(report) == {"env.opencl-icd": "fail"}
    assert NO_ENGINE in report.first_failure.summary


def test_engine_error_is_laid_on_a_missing_opencl_driver(computer):
    computer.plug(A770)
    computer.set(OCL_ICD_VENDORS=None)
    computer.outcomes["opencl"] = Outcome({"devices": 0})
    computer.torch_fails(NO_ENGINE)
    report = computer.report()
    assert complaints(report) == {"opencl.driver": "fail"}
    assert "intel-opencl-icd" in report.first_failure.fix

    computer.write("etc/OpenCL/vendors/intel.icd")
    computer.set(CONDA_PREFIX="/opt/conda")
    assert "OCL_ICD_VENDORS=/etc/OpenCL/vendors" in computer.report().first_failure.fix


def test_engine_error_is_laid_on_an_old_torch(computer):
    computer.plug(A770)
    facts = TORCH | {"version": "2.6.0+xpu", "devices": [{"name": "GPU"}]}
    computer.outcomes["torch"] = Outcome(facts, NO_ENGINE)
    assert complaints(computer.report()) == {"torch.build": "fail"}


@pytest.mark.parametrize(
    ("cards", "advice"),
    [([A770, METEOR_LAKE], "export ZE_AFFINITY_MASK=0"), ([A770], "pip install --upgrade torch")],
)
def test_engine_error_that_no_other_check_explains(computer, cards, advice):
    computer.plug(*cards)
    computer.torch_fails(NO_ENGINE)
    report = computer.report()
    assert complaints(report) == {"torch.compute": "fail"}
    assert advice in report.first_failure.fix


def test_sycl_cache_is_blamed_for_a_crash_and_for_nothing_else(computer):
    computer.plug(A770)
    computer.set(SYCL_CACHE_PERSISTENT=1)
    computer.torch_fails("a matmul on xpu:0 crashed (Segmentation fault)")
    assert complaints(computer.report()) == {"env.sycl-cache": "fail"}
    computer.torch_fails(NO_ENGINE)
    assert complaints(computer.report()) == {"env.sycl-cache": "warn", "torch.compute": "fail"}


def test_a_probes_error_gets_the_fix_that_explain_knows(computer):
    computer.plug(A770)
    computer.torch_fails("a copy to xpu:0 failed: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY")
    assert "NEOReadDebugKeys=1" in computer.report().first_failure.fix


def test_old_deepspeed(computer):
    computer.plug(A770)
    computer.install("deepspeed", "0.5.9")
    assert complaints(computer.report()) == {"deepspeed.import": "fail"}


@pytest.mark.parametrize(
    ("kind", "reason", "advice"),
    [
        ("xpu", "torch sees 1", "site-packages"),
        (None, "DS_ACCELERATOR=cpu", "unset DS_ACCELERATOR"),
    ],
)
def test_deepspeed_picks_its_own_accelerator(computer, kind, reason, advice):
    computer.plug(A770)
    computer.set(DS_ACCELERATOR="cpu")
    facts = {"imported": True, "class": "Stock", "ours": False, "kind": kind, "reason": reason}
    computer.outcomes["deepspeed"] = Outcome(facts)
    report = computer.report()
    assert complaints(report) == {"deepspeed.accelerator": "fail"}
    assert advice in report.first_failure.fix


@pytest.mark.parametrize(
    ("distribution", "version", "expected"),
    [
        ("intel-extension-for-pytorch", "2.7.10+xpu", {"legacy.packages": "warn"}),
        ("intel-extension-for-pytorch", "2.8.10+xpu", {}),
        ("oneccl_bind_pt", "2.7.0+xpu", {"legacy.packages": "warn"}),
        ("intel-extension-for-deepspeed", "0.9.4", {"legacy.packages": "warn"}),
    ],
)
def test_retired_packages(computer, distribution, version, expected):
    computer.plug(A770)
    computer.install("torch", "2.8.0+xpu")
    computer.install(distribution, version)
    report = computer.report()
    assert complaints(report) == expected
    assert (
        not expected or f"pip uninstall {distribution}" in check_of(report, "legacy.packages").fix
    )


def test_without_compilers_training_fails_only_if_kernels_are_required(computer):
    computer.plug(A770)
    computer.outcomes["compilers"] = Outcome({"cxx_error": "no g++", "sycl_error": "no icpx"})
    computer.set(DS_XPU_REQUIRE_KERNELS=0, DS_XPU_CACHE=computer.root / "cache")
    report = computer.report()
    assert complaints(report) == {"compiler.cxx": "warn", "compiler.sycl": "warn"}
    lacks = {row["op"]: row["lacks"] for row in rows_of(report, "ops")}
    assert (lacks["fused_adam"], lacks["cpu_adam"]) == ("a SYCL compiler", "g++")

    computer.set(DS_XPU_REQUIRE_KERNELS=1)
    assert computer.report().first_failure.id == "compiler.cxx"


@pytest.mark.parametrize(("runtime", "status"), [("2025.3.2", "ok"), ("2024.2.1", "warn")])
def test_real_icpx_against_a_runtime_without_a_compiler(computer, runtime, status):
    computer.use_runtime("2025.3")
    icpx = require_path(TOOLS / "icpx/bin", ".ci/install-kernels.sh")
    computer.set(PATH=f"{os.environ['PATH']}:{icpx}")
    computer.outcomes["compilers"] = run_probe(Probe("compilers"), 120)
    machine = computer.examine()
    installed = replace(compilers.find_runtime(), version=runtime)
    computer.monkeypatch.setattr(compilers, "find_runtime", lambda: installed)
    check = compilers.sycl(machine)
    assert check.status == status and "Compiler 2025.3" in check.summary


def test_a_torchaudio_for_another_torch_is_named(computer):
    computer.plug(A770)
    computer.write("site/torchaudio/__init__.py", "raise OSError('libcudart.so.13: no such file')")
    computer.install("torchaudio", "2.11.0")
    computer.set(PYTHONPATH=computer.root / "site")
    computer.outcomes["companions"] = run_probe(Probe("companions"), 120)
    check = check_of(computer.report(), "torch.companions")
    assert check.status == "fail" and "libcudart" in check.summary
    assert "torchaudio torch==2.13.0 --index-url" in check.fix


def test_a_torch_that_hides_failed_collectives_is_warned_of(computer):
    computer.plug(A770, A770)
    facts = computer.examine().probe("torch").facts
    computer.outcomes["torch"] = Outcome(facts | {"version": "2.14.1+xpu"})
    check = check_of(computer.report(), "torch.build")
    assert check.status == "warn" and "torch==2.13.0" in check.fix
