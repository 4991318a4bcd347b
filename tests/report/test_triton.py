"""Triton is a folder and its metadata here, laid out as Intel's wheel is. The compiler is real."""

import pytest

from ds_xpu import triton_support
from ds_xpu.commands.children import Outcome, Probe, run_probe
from ds_xpu.report.selftest.triton import check_compiled, try_triton
from tests.report.computer import check_of, complaints
from tests.rigs.level_zero import A770


@pytest.fixture
def with_triton(computer):
    computer.write("site/triton/__init__.py")
    computer.write("site/triton/backends/intel/driver.py")
    computer.install("triton-xpu", "3.7.2")
    computer.install("torch", "2.13.0+xpu", "triton-xpu (==3.7.2) ; platform_system == 'Linux'")
    computer.set(CXX="g++")
    return computer


def test_nothing_is_lacking(with_triton):
    assert triton_support.first_lack() is None


def test_cudas_triton_over_intels(with_triton):
    with_triton.install("triton", "3.7.0")
    problem, commands = triton_support.first_lack()
    assert "CUDA's Triton" in problem
    assert commands[-1].endswith("'triton-xpu==3.7.2'")


def test_a_triton_for_other_gpus(computer):
    computer.write("site/triton/__init__.py")
    computer.install("triton", "3.7.0")
    assert "no XPU backend" in triton_support.first_lack().problem


@pytest.mark.parametrize(
    ("header", "package"), [("Python.h", "python3-dev"), ("level_zero/ze_api.h", "libze-dev")]
)
def test_a_header_that_the_compiler_cannot_use(with_triton, header, package, monkeypatch):
    with_triton.write(f"sdk/include/{header}", "#error")
    if header == "Python.h":
        monkeypatch.setattr("sysconfig.get_path", lambda _: with_triton.root / "sdk/include")
    with_triton.set(ZE_PATH=with_triton.root / "sdk")
    problem, commands = triton_support.first_lack()
    assert header in problem and commands == [f"sudo apt install {package}"]


def test_a_loader_that_the_linker_cannot_use(with_triton):
    with_triton.write("site/triton/backends/intel/lib/libze_loader.so", "damaged (")
    assert "libze_loader.so" in triton_support.first_lack().problem


def test_no_compiler(with_triton):
    with_triton.set(PATH="/nowhere")
    assert "no C++ compiler" in triton_support.first_lack().problem


def test_the_report_warns_of_a_missing_triton_and_the_self_test_waits(computer):
    computer.plug(A770)
    computer.outcomes["triton"] = run_probe(Probe("triton"), 120)
    report = computer.report()
    assert complaints(report) == {"compiler.triton": "warn"}
    assert "pip install" in check_of(report, "compiler.triton").fix
    assert try_triton(computer.examine(), 1).summary == "Waits on compiler.triton."


@pytest.mark.parametrize(
    ("outcome", "status"), [(Outcome({"right": False}), "fail"), (Outcome({}, "crashed"), "warn")]
)
def test_a_compiled_function_that_goes_wrong(outcome, status):
    assert check_compiled(outcome).status == status


@pytest.mark.slow
def test_the_self_tests_function_compiles_for_the_cpu():
    check = check_compiled(run_probe(Probe("triton", {"device_name": "cpu"}), 600))
    assert check.status == "ok", check.summary


@pytest.mark.slow
def test_the_accelerator_offers_triton_only_when_it_can_compile(request, monkeypatch, caplog):
    from ds_xpu.accelerator import xpu  # before torch can mistake the folder for Triton

    with_triton = request.getfixturevalue("with_triton")
    monkeypatch.setattr(xpu.XpuAccelerator, "is_available", lambda self: True)
    monkeypatch.setattr("os.environ", dict(triton_support.os.environ))
    for installed_over in False, True:
        if installed_over:
            with_triton.install("triton", "3.7.0")
        xpu.triton_can_compile.cache_clear()
        assert xpu.XpuAccelerator().is_triton_supported() != installed_over
    xpu.triton_can_compile.cache_clear()
    assert "CUDA's Triton" in caplog.text
