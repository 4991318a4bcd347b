"""A kernel's argument is declared once, in C++, and one stem names each op."""

import subprocess

import pytest
import torch

from ds_xpu.csrc import KERNEL_FILES
from ds_xpu.runtime import declarations, kernels, spirv
from ds_xpu.runtime.programs import PROGRAMS, build
from tests.rigs.ops import DEVICE
from tests.rigs.tools import REPO

DECLARED = """
#include <cstddef>
#include <cstdint>
#include <cstdio>
#define DS_XPU_SHARED
using Address = uint64_t;
DS_XPU_SHARED constexpr int32_t kSomeLimit = 0x17;
DS_XPU_SHARED constexpr float kTiny = 0x1p-90f;
DS_XPU_SHARED struct Inner {
  int64_t wide;  // a comment; with a semicolon
  int32_t narrow;
};
DS_XPU_SHARED struct Arguments {
  float first;
  Inner inner;
  int32_t last;
  Address memory;
};
int main() {
  Arguments a;
  if (fread(&a, sizeof a, 1, stdin) != 1 || getchar() != EOF) return 1;
  printf("%g %ld %d %d %lu", a.first, a.inner.wide, a.inner.narrow, a.last, a.memory);
}
"""


@pytest.fixture
def compile_reader(monkeypatch, tmp_path):
    def compile_text(text):
        monkeypatch.setitem(KERNEL_FILES, str(tmp_path), tmp_path / "example.cpp")
        (tmp_path / "example.cpp").write_text(text)
        text += "".join(declarations.layout_assertions(str(tmp_path)))
        command = ["g++", "-xc++", "-std=c++17", "-", "-o", tmp_path / "reader"]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    return compile_text


def test_cpp_reads_what_python_packs_padding_and_all(compile_reader, tmp_path):
    assert compile_reader(DECLARED).returncode == 0
    cpp, tensor = declarations.declared(str(tmp_path)), torch.ones(1)
    arguments = cpp.Arguments(first=0.5, inner=cpp.Inner(-(2**40), 3), last=-4, memory=tensor)
    printed = subprocess.check_output(tmp_path / "reader", input=arguments.layout.pack(arguments))
    assert printed.decode() == f"0.5 {-(2**40)} 3 -4 {tensor.data_ptr()}"
    assert (cpp.SOME_LIMIT, cpp.TINY) == (23, 2.0**-90)


@pytest.mark.parametrize(
    "text",
    [DECLARED.replace("float first;", "float first, unseen[3];"), "#pragma pack(4)" + DECLARED],
    ids=["field", "layout"],
)
def test_a_mismatch_fails_the_build(compile_reader, text):
    finished = compile_reader(text)
    assert finished.returncode and "static assertion failed" in finished.stderr


@pytest.mark.parametrize("name", ["adam_fp32", "partition_lion_fp32_fp32"])
def test_a_kernel_refuses_another_kernels_argument(name):
    stem = "lion" if "lion" in name else "adam"
    kernel = kernels.load(torch.empty(0, device=DEVICE).device, stem, name)
    with pytest.raises(TypeError, match=rf"{name} takes .*{stem}.cpp.\w*Arguments"):
        kernel.launch(declarations.declared("lion.cpp").Arguments(None, None, None), 1, 1)


def test_a_changed_header_is_in_the_programs_key(monkeypatch, tmp_path):
    [program] = (each for each in PROGRAMS if each.name == "quantize-gpu")
    before = program.inputs()
    changed = KERNEL_FILES["codes.hpp"].read_text().replace("kHeldPacks = 4", "kHeldPacks = 2")
    (tmp_path / "codes.hpp").write_text(changed)
    monkeypatch.setitem(KERNEL_FILES, "codes.hpp", tmp_path / "codes.hpp")
    assert program.inputs() != before


@pytest.mark.parametrize("program", [p for p in PROGRAMS if p.cpu_layout], ids=lambda p: p.stem)
def test_one_stem_names_an_op(program):
    stem, family = program.stem, program.source.parent.name
    for path in (f"ds_xpu/ops/{family}/{stem}.py", f"tests/ops/test_{stem}.py"):
        assert (REPO / path).exists()
    prefixes = (f"{stem}_", f"partition_{stem}_")
    assert all(name.startswith(prefixes) for name in spirv.entry_points(build(program)))
