"""A kernel's argument is declared once, and one stem names each op."""

import subprocess
import sys
from types import ModuleType

import pytest
import torch

from ds_xpu.csrc.kernels import lion
from ds_xpu.runtime import declarations, kernels, spirv
from ds_xpu.runtime.programs import PROGRAMS, build
from tests.rigs.ops import DEVICE
from tests.rigs.tools import REPO

DECLARED = """
from typing import NamedTuple
from ds_xpu.csrc.fields import Address, Float, Int32, Int64

SOME_LIMIT: Int32 = 7

class Inner(NamedTuple):
    wide: Int64
    narrow: Int32

class Arguments(NamedTuple):
    first: Float
    inner: Inner
    last: Int32
    memory: Address
"""
READER = """
#include <cstdio>
int main() {
  Arguments a;
  if (fread(&a, sizeof a, 1, stdin) != 1 || getchar() != EOF) return 1;
  printf("%g %ld %d %d %lu %d",
         a.first, a.inner.wide, a.inner.narrow, a.last, a.memory, kSomeLimit);
}
"""


@pytest.fixture
def module(monkeypatch):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    exec(DECLARED, vars(module))
    return module


def compile_reader(text, folder):
    command = ["g++", "-xc++", "-std=c++17", "-", "-o", folder / "reader"]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def test_cpp_reads_what_python_packs_padding_and_all(module, tmp_path):
    assert compile_reader(declarations.header(module) + READER, tmp_path).returncode == 0
    tensor = torch.ones(1)
    arguments = module.Arguments(first=0.5, inner=module.Inner(-(2**40), 3), last=-4, memory=tensor)
    packed = declarations.layout_of(module.Arguments).pack(arguments)
    printed = subprocess.check_output(tmp_path / "reader", input=packed).decode()
    assert printed == f"0.5 {-(2**40)} 3 -4 {tensor.data_ptr()} 7"


@pytest.mark.parametrize(
    ("before", "reader", "complaint"),
    [
        ("", READER.replace("a.last", "a.renamed"), "renamed"),
        ("#pragma pack(4)\n", READER, "static assertion failed"),
    ],
    ids=["field", "layout"],
)
def test_a_mismatch_fails_the_build(module, tmp_path, before, reader, complaint):
    finished = compile_reader(before + declarations.header(module) + reader, tmp_path)
    assert finished.returncode and complaint in finished.stderr


def test_a_kernel_refuses_another_programs_argument():
    kernel = kernels.load(torch.empty(0, device=DEVICE).device, "adam", "adam_fp32")
    with pytest.raises(TypeError, match=r"adam_fp32 takes .*adam.Arguments"):
        kernel.launch(lion.Arguments(None, None, None), 1, 1)


def test_a_changed_declaration_is_in_the_programs_key(monkeypatch):
    [program] = (each for each in PROGRAMS if each.name == "quantize-gpu")
    before = program.inputs()
    monkeypatch.setattr("ds_xpu.csrc.kernels.groups.HELD_PACKS", 2)
    assert program.inputs() != before


@pytest.mark.parametrize("program", [p for p in PROGRAMS if p.cpu_layout], ids=lambda p: p.stem)
def test_one_stem_names_an_op(program):
    stem = program.stem
    for path in (f"csrc/kernels/{stem}.py", f"ds_xpu/ops/{stem}.py", f"tests/ops/test_{stem}.py"):
        assert (REPO / path).exists()
    assert all(name.startswith(f"{stem}_") for name in spirv.entry_points(build(program)))
