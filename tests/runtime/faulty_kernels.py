"""A program with a kernel for each fault that the tests on Intel's driver must notice."""

from pathlib import Path

from ds_xpu.runtime.programs import Program

SOURCE = """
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
// 160 values that are all alive at once, in 128 registers.
DS_XPU_INLINE void too_many_values(uint64_t at) {
  float* data = global<float>(at) + item_index();
  float values[160] = {};
  for (int turn = 0; turn < global<int>(at)[0]; ++turn)
#pragma unroll
    for (int i = 0; i < 160; ++i) values[i] += values[(i + 1) % 160] * data[turn];
#pragma unroll
  for (int i = 0; i < 160; ++i) data[256 * i] = values[i];
}
DS_XPU_INLINE void nothing(uint64_t) {}
DS_XPU_KERNEL(doubles, in_double)
DS_XPU_KERNEL(scratch, on_the_stack)
DS_XPU_KERNEL(spills, too_many_values)
DS_XPU_KERNEL(no_pointers, nothing)
"""


class Faulty(Program):
    source = Path("faulty.cpp")

    def files(self):
        return Program("lion", cpu_layout=False).files() | {self.source.name: SOURCE}


FAULTY = Faulty("faulty", cpu_layout=False)
