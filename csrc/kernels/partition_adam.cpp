// Adam and AdamW on a ZeRO partition, from the gradients as they lie to the model's weights.
#include "adam_update.hpp"
#include "partition.hpp"
#include "partition_adam.declared.hpp"

template <class Storage, class Grad>
DS_XPU_INLINE void partition_adam(const Arguments& a) {
  const Chunk chunk = this_chunk(a.flat);
  adam_pass<Storage>(a.factors, a.state, chunk, Surroundings<Grad>(a.flat, chunk));
}

// Named for the master's type, then the gradient's.
DS_XPU_KERNEL(partition_adam_fp32_fp32, partition_adam<Nearest<float>, float>)
DS_XPU_KERNEL(partition_adam_fp32_fp16, partition_adam<Nearest<float>, Fp16>)
DS_XPU_KERNEL(partition_adam_fp32_bf16, partition_adam<Nearest<float>, Bf16>)
DS_XPU_KERNEL(partition_adam_bf16_fp32, partition_adam<Stochastic, float>)
DS_XPU_KERNEL(partition_adam_bf16_bf16, partition_adam<Stochastic, Bf16>)
