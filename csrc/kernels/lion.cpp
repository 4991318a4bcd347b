// Lion on any number of tensors in one launch.
#include "lion.declared.hpp"
#include "lion_update.hpp"

template <class T>
DS_XPU_INLINE void lion(const Arguments& a) {
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  lion_pass<Nearest<T>>(a.factors, row, chunk, LoneGradient<T>{chunk.template in<T>(row.grad)});
}

DS_XPU_KERNEL(lion_fp32, lion<float>)
DS_XPU_KERNEL(lion_fp16, lion<Fp16>)
DS_XPU_KERNEL(lion_bf16, lion<Bf16>)
