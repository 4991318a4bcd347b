// Adam with 8-bit moments on a ZeRO partition.
#include "block_moments.hpp"
#include "partition.hpp"
#include "partition_adam8bit.declared.hpp"

template <class Storage, class Grad>
DS_XPU_INLINE void partition_adam8bit(const Arguments& a) {
  const Chunk chunk = this_chunk(a.flat);
  adam8bit_pass<Storage>(a.factors, a.state, chunk, Surroundings<Grad>(a.flat, chunk));
}

// Named for the master's type, then the gradient's.
DS_XPU_KERNEL(partition_adam8bit_fp32_fp32, partition_adam8bit<Nearest<float>, float>)
DS_XPU_KERNEL(partition_adam8bit_fp32_fp16, partition_adam8bit<Nearest<float>, Fp16>)
DS_XPU_KERNEL(partition_adam8bit_fp32_bf16, partition_adam8bit<Nearest<float>, Bf16>)
DS_XPU_KERNEL(partition_adam8bit_bf16_fp32, partition_adam8bit<Stochastic, float>)
DS_XPU_KERNEL(partition_adam8bit_bf16_bf16, partition_adam8bit<Stochastic, Bf16>)
