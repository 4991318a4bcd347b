"""Every program in csrc/kernels, through Intel's GPU compiler for Max and Arc."""

import re
import subprocess

import pytest

from ds_xpu.runtime import spirv
from ds_xpu.runtime.compilers import find_compiler
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.programs import PROGRAMS, Program, build
from tests.rigs.tools import require_program

CAPABILITY, FUNCTION, PARAMETER = 17, 54, 55
FLOAT64 = 10
MAX, ARC = "pvc", "acm-g10"

BAD_KERNELS = """
#include "pack.hpp"
using Arguments = uint64_t;
DS_XPU_INLINE void in_double(uint64_t at) {
  global<float>(at)[0] = sycl::sqrt(global<float>(at)[1] + 0.1);
}
DS_XPU_INLINE void on_the_stack(uint64_t at) {
  int* data = global<int>(at);
  int table[2048];
  for (int i = 0; i < 2048; ++i) table[data[i] & 2047] = i;
  data[item_index()] = table[data[item_index()] & 2047];
}
DS_XPU_KERNEL(doubles, in_double)
DS_XPU_KERNEL(scratch, on_the_stack)
"""

gpu_programs = pytest.mark.parametrize(
    "program", [program for program in PROGRAMS if not program.cpu_layout], ids=lambda p: p.stem
)


def has_doubles(module):
    instructions = spirv.instructions(module)
    return any(opcode == CAPABILITY and words[1] == FLOAT64 for opcode, words in instructions)


def compile_for(device, module, folder):
    """What `ocloc` printed, and the text of the binary's .ze_info section."""
    (folder / "k.spv").write_bytes(module)
    command = [require_program("ocloc", "intel-opencl-icd"), "compile", "-file", "k.spv"]
    command += ["-spirv_input", "-device", device, "--format", "zebin"]
    command += ["-options", "-cl-intel-greater-than-4GB-buffer-required"]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    (binary,) = folder.glob("*.bin")
    return finished.stdout + finished.stderr, re.search(rb"kernels:[^\0]*", binary.read_bytes())[0]


def uses_scratch(ze_info):
    return b"per_thread_memory_buffers" in ze_info


@gpu_programs
@pytest.mark.parametrize("device", [MAX, ARC])
def test_builds_with_no_doubles_spills_or_scratch(program, device, tmp_path):
    module = build(program)
    assert not has_doubles(module)
    messages, ze_info = compile_for(device, module, tmp_path)
    assert "spill" not in messages
    assert not uses_scratch(ze_info)
    assert re.findall(rb"simd_size: +(\d+)", ze_info) == [b"16"] * len(spirv.entry_points(module))


@gpu_programs
def test_a_kernel_picked_out_as_at_run_time_builds_alone(program, tmp_path):
    name = max(spirv.entry_points(build(program)))
    _, ze_info = compile_for(ARC, spirv.only_kernel(build(program), name), tmp_path)
    assert set(re.findall(rb"name: +__sycl_kernel_(\w+)", ze_info)) == {name.encode()}


def test_the_checks_catch_bad_kernels(tmp_path):
    (tmp_path / "bad.cpp").write_text(BAD_KERNELS)
    lion = Program("lion", cpu_layout=False)
    lion.write_files(tmp_path)  # for its headers
    find_compiler().compile(tmp_path / "bad.cpp", lion.flags, tmp_path / "bad.spv")
    module = (tmp_path / "bad.spv").read_bytes()
    assert has_doubles(module)
    assert uses_scratch(compile_for(MAX, spirv.only_kernel(module, "scratch"), tmp_path)[1])


@gpu_programs
def test_every_kernel_takes_its_one_argument(program):
    parameters, function = {}, None
    for opcode, words in spirv.instructions(build(program)):
        if opcode == FUNCTION:
            function = words[2]
        elif opcode == PARAMETER:
            parameters[function] = parameters.get(function, 0) + 1
    assert {parameters.get(id_) for id_ in spirv.entry_points(build(program)).values()} == {1}


def test_an_unknown_kernel_is_named():
    with pytest.raises(KernelError, match="no kernel named adam_fp8"):
        spirv.only_kernel(build(Program("adam", cpu_layout=True)), "adam_fp8")
