// Adam and AdamW on any number of tensors in one launch.
#include "adam.declared.hpp"
#include "adam_update.hpp"

template <class Storage>
DS_XPU_INLINE void adam(const Arguments& a) {
  using T = typename Storage::Type;
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  adam_pass<Storage>(a.factors, row, chunk, LoneGradient<T>{chunk.template in<T>(row.grad)});
}

DS_XPU_KERNEL(adam_fp32, adam<Nearest<float>>)
DS_XPU_KERNEL(adam_fp16, adam<Nearest<Fp16>>)
DS_XPU_KERNEL(adam_bf16, adam<Nearest<Bf16>>)
DS_XPU_KERNEL(adam_bf16_stochastic, adam<Stochastic>)
