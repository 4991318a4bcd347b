// Lion on a ZeRO partition, from the gradients as they lie to the model's weights.
#include "lion_update.hpp"
#include "partition.hpp"
#include "partition_lion.declared.hpp"

template <class Storage, class Grad>
DS_XPU_INLINE void partition_lion(const Arguments& a) {
  const Chunk chunk = this_chunk(a.flat);
  const uint32_t key = noise_key(a.state.seed, a.step, chunk.start);
  lion_pass<Storage>(a.factors, a.state, chunk, Surroundings<Grad>(a.flat, chunk), key);
}

// Named for the master's type, then the gradient's.
DS_XPU_KERNEL(partition_lion_fp32_fp32, partition_lion<Nearest<float>, float>)
DS_XPU_KERNEL(partition_lion_fp32_fp16, partition_lion<Nearest<float>, Fp16>)
DS_XPU_KERNEL(partition_lion_fp32_bf16, partition_lion<Nearest<float>, Bf16>)
DS_XPU_KERNEL(partition_lion_bf16_fp32, partition_lion<Stochastic, float>)
DS_XPU_KERNEL(partition_lion_bf16_bf16, partition_lion<Stochastic, Bf16>)
