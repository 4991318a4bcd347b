"""Reads what a SPIR-V module demands of a device."""

from ds_xpu.runtime import spirv

EXECUTION_MODE, SUBGROUP_SIZE = 16, 35


def sub_group_sizes(module):
    """Of all its kernels. None stands for one that leaves the choice to the driver."""
    demanded = {
        words[1]: words[3]
        for opcode, words in spirv.instructions(module)
        if opcode == EXECUTION_MODE and words[2] == SUBGROUP_SIZE
    }
    return {demanded.get(kernel) for kernel in spirv.entry_points(module).values()}
