// Adam with 8-bit moments on any number of tensors in one launch.
#include "adam8bit.declared.hpp"
#include "block_moments.hpp"

template <class Storage>
DS_XPU_INLINE void adam8bit(const Arguments& a) {
  using T = typename Storage::Type;
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  adam8bit_pass<Storage>(a.factors, row, chunk, LoneGradient<T>{chunk.template in<T>(row.grad)});
}

DS_XPU_KERNEL(adam8bit_fp32, adam8bit<Nearest<float>>)
DS_XPU_KERNEL(adam8bit_bf16, adam8bit<Stochastic>)
