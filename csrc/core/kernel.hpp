// What every kernel is made of: its declaration, and where a work-item stands.
//
// A program is built in one of two layouts. In the GPU layout, a work-group has many items and each
// moves 16 bytes at a time. In the CPU layout, a work-group is one item that walks a long run in
// SIMD registers, which spares the gathers that vectorising across items would need.
#pragma once

#include <cstddef>
#include <cstdint>
// Narrower headers build faster, but releases move definitions between them.
#include <sycl/sycl.hpp>
// Before 2026, sycl.hpp leaves this one out.
#include <sycl/ext/oneapi/work_group_static.hpp>

namespace syclx = sycl::ext::oneapi::experimental;

#ifdef DS_XPU_CPU_LAYOUT
constexpr bool kCpuLayout = true;
constexpr int kSubGroupSize = 1;
#define DS_XPU_WORK_GROUP [[sycl::reqd_work_group_size(1)]]
#else
// Every Xe GPU has this width. Left to choose, the compiler takes 32 on Max, and spills, or 8 on
// Arc.
#ifndef DS_XPU_SUB_GROUP_SIZE
#define DS_XPU_SUB_GROUP_SIZE 16
#endif
constexpr bool kCpuLayout = false;
constexpr int kSubGroupSize = DS_XPU_SUB_GROUP_SIZE;
// An attribute, since icpx 2025 leaves the property of the same meaning out of the SPIR-V.
#define DS_XPU_WORK_GROUP [[sycl::reqd_sub_group_size(kSubGroupSize)]]
#endif

// Marks a struct or a constant that Python uses too. ds_xpu/runtime/declarations.py reads it from
// here, and so takes only plain fields, one to a line, and literal values.
#define DS_XPU_SHARED
using Address = uint64_t;

// Declares kernel `name`, which hands its one argument to the function given last.
#define DS_XPU_KERNEL(name, ...) DS_XPU_KERNEL_TAKING(Arguments, name, __VA_ARGS__)
#define DS_XPU_KERNEL_TAKING(Type, name, ...)                                                      \
  extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((syclx::nd_range_kernel<1>)) DS_XPU_WORK_GROUP void \
  name(Type arguments) {                                                                           \
    __VA_ARGS__(arguments);                                                                        \
  }

// A call that is left standing passes packs through scratch memory on Xe.
#define DS_XPU_INLINE [[gnu::always_inline]] inline

DS_XPU_INLINE sycl::nd_item<1> this_item() {
  return sycl::ext::oneapi::this_work_item::get_nd_item<1>();
}
DS_XPU_INLINE int64_t work_group_index() { return this_item().get_group(0); }
DS_XPU_INLINE int item_index() { return kCpuLayout ? 0 : this_item().get_local_id(0); }
DS_XPU_INLINE int item_count() { return kCpuLayout ? 1 : this_item().get_local_range(0); }
