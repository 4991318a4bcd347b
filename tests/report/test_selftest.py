from unittest.mock import Mock

import pytest

from ds_xpu import settings
from ds_xpu.commands.children import Outcome
from ds_xpu.hardware import measured
from ds_xpu.report.build import build_kernels
from ds_xpu.report.selftest import check_kernels
from ds_xpu.report.selftest.collectives import check_sharding, check_sums, run_ranks
from ds_xpu.runtime import spirv
from ds_xpu.runtime.programs import PROGRAMS, build
from tests.rigs import launch


@pytest.mark.slow
def test_selftest_runs_every_gpu_kernel_and_an_all_reduce(monkeypatch, run_json, tmp_path):
    # The simulated rates must not become this machine's, which other jobs would read.
    monkeypatch.setattr(measured, "_path", lambda: tmp_path / "rates.json")
    ranks = launch.usable_ranks("xpu", 2)
    for name, value in launch.environment("xpu", ranks).items():
        monkeypatch.setenv(name, value)
    status, document = run_json("--selftest", "--timeout", 300)
    checks = {check["id"]: check for check in document["checks"]}
    assert status == 0, checks[document["first_failure"]]
    assert [check for check in checks.values() if check["status"] == "warn"] == []

    kernels = sum(len(spirv.entry_points(build(each))) for each in PROGRAMS if not each.cpu_layout)
    assert checks["selftest.kernels"]["summary"] == f"{kernels} kernels gave the known answers."
    assert document["kernels"][0]["case"] == "copy"
    assert {row["result"] for row in document["kernels"]} == {"ok"}
    assert checks["selftest.all-reduce"]["status"] == ("ok" if ranks > 1 else "skip")
    assert checks["selftest.sharding"]["status"] == ("ok" if ranks > 1 else "skip")
    assert len(document["all_reduce"]) == (3 if ranks > 1 else 0)
    rates = measured.load()
    assert ranks == 1 or 0 <= rates.pop("mirrored") <= 1
    assert rates.keys() == {"matmul", "host", *["link"] * (ranks > 1)} and min(rates.values()) > 0
    assert f"{rates['matmul']:.3g} TFLOPS" in checks["selftest.rates"]["summary"]


@pytest.mark.parametrize("damage", [0.01, float("nan")])
def test_one_wrong_value_fails_a_kernel(damage):
    import torch

    from ds_xpu.ops.core.cases import cases_of
    from ds_xpu.report.probes.kernels import check_and_time

    (case,) = (each for each in cases_of("adam") if each.name == "adam fp32")
    problem = case.on("cpu", repeats=8)

    def damaged():
        results = problem.run()
        results[2][-1] += damage
        return results

    faulty = Mock(on=lambda *_: problem._replace(run=damaged), check=case.check)
    with pytest.raises(ArithmeticError, match="1 of 262144 values"):
        check_and_time(faulty, torch.device("cpu"), 262144)


def test_a_failed_case_fails_the_check():
    rows = [{"case": "copy", "result": "ok"}, {"case": "lion fp16", "result": "3 values are wrong"}]
    check = check_kernels(Outcome({"rows": rows}))
    assert check.status == "fail" and "lion fp16: 3 values are wrong" in check.summary


def test_a_rank_that_dies_stops_the_others(tmp_path, monkeypatch):
    source = "import os, signal; os.abort() if os.environ['RANK'] == '1' else signal.pause()"
    (tmp_path / "deepspeed.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    check = check_sums(run_ranks(3, timeout=3600))
    assert check.status == "fail" and "crashed (Aborted)" in check.summary


def test_an_all_reduce_that_hangs_suggests_the_ring():
    check = check_sums([Outcome({"backend": "xccl"}, "an all-reduce did not finish in 135 s")])
    assert check.status == "fail" and "export CCL_ALLREDUCE=ring" in check.fix


@pytest.mark.slow
def test_build_needs_no_torch_and_leaves_a_cache_that_needs_no_compiler(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("DS_XPU_CACHE", str(tmp_path / "cache"))
    lion = [program for program in PROGRAMS if program.name == "lion-gpu"]

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in build_kernels(lion, 300).first_failure.summary
    monkeypatch.delenv("CXX")
    assert build_kernels(lion, 300).first_failure is None
    assert len(list(settings.cache_dir().glob("*lion-gpu.spv"))) == 1
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build_kernels(lion, 300).first_failure is None


def test_build_fails_if_the_cache_cannot_be_written(monkeypatch):
    monkeypatch.setenv("DS_XPU_CACHE", "/dev/null/cache")
    assert "cannot be written" in build_kernels([], 300).first_failure.summary


@pytest.mark.slow
def test_build_command_builds_every_program(run_json):
    status, document = run_json("--build", "--timeout", 300)
    assert status == 0
    assert [row["program"] for row in document["programs"]] == [each.name for each in PROGRAMS]


def test_a_wrong_all_gather_fails():
    right = Outcome({"rows": [], "wrong_others": []})
    wrong = Outcome({"rows": [], "wrong_others": ["all-gather of 33 bfloat16 values"]})
    assert check_sharding([right, right]).status == "ok"
    assert (
        check_sharding([right, wrong]).summary == "The all-gather of 33 bfloat16 values is wrong."
    )
