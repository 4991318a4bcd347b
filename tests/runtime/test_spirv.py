"""What every program's SPIR-V must be like. test_gpu_driver.py goes on to the machine code."""

import pytest

from ds_xpu.ops.core.cases import cases_of
from ds_xpu.runtime import spirv
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.programs import PROGRAMS, Program, build
from tests.rigs.spirv import sub_group_sizes
from tests.runtime.faulty_kernels import FAULTY

CAPABILITY, FUNCTION, PARAMETER = 17, 54, 55
FLOAT64 = 10

gpu_programs = pytest.mark.parametrize(
    "program", [program for program in PROGRAMS if not program.cpu_layout], ids=lambda p: p.stem
)


def has_doubles(module):
    instructions = spirv.instructions(module)
    return any(opcode == CAPABILITY and words[1] == FLOAT64 for opcode, words in instructions)


@gpu_programs
def test_has_no_doubles(program):
    assert not has_doubles(build(program))


@gpu_programs
def test_every_kernel_demands_sub_groups_of_16(program):
    assert sub_group_sizes(build(program)) == {16}


@pytest.mark.slow
def test_a_double_is_noticed():
    assert has_doubles(build(FAULTY))


@gpu_programs
def test_every_kernel_has_a_case(program):
    covered = {name for case in cases_of(program.stem) for name in case.kernels}
    missing = set(spirv.entry_points(build(program))) - covered
    assert not missing, f"add a case to the cases_for({program.stem!r}) function"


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
