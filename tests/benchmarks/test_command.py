"""That the benchmark runs and checks what it times. Its figures are not judged here."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks import quantizer
from benchmarks.case import OURS, Case
from benchmarks.measure import measure
from tests.rigs.launch import environment
from tests.rigs.tools import REPO

CPU = torch.device("cpu")


def test_the_command_writes_a_table_json_and_a_plot(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--device=cpu", "--log2-elements=16"]
    command += [f"--out={tmp_path}", "--only=bf16|lion|lamb|int4 /128|e2m1|bucket|^growth"]
    printed = subprocess.check_output(command, env=environment("host", 1), cwd=REPO, text=True)

    results = json.loads((tmp_path / "cpu.json").read_text())
    assert len(results["cases"]) == 18
    for case in results["cases"]:
        assert case["name"] in printed
        assert case["share_of_copy"] == case["seconds"]["copy"] / case["seconds"][OURS]
        assert case["temporary_bytes"] < case["bytes_moved"] / 50
    assert all(label in printed for label in results["figures"]) and results["figures"]
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_is_not_timed(monkeypatch):
    name = "dequantize int8 /128"
    case = dict(quantizer.cases(CPU, 2**16))[name](name)
    right = quantizer.ours.dequantize
    monkeypatch.setattr(quantizer.ours, "dequantize", lambda *arguments: right(*arguments) * 1.01)
    with pytest.raises(RuntimeError, match="differs from eager torch"):
        measure(case, CPU)


def test_a_case_that_launches_no_kernel_is_not_timed():
    with pytest.raises(RuntimeError, match="launched no SYCL kernel"):
        measure(Case("idle", 8, {OURS: list}, check=list), CPU)
