// Adam and AdamW on any number of tensors in one launch, or on a ZeRO partition.
#include "adam_update.hpp"
#include "partition.hpp"

DS_XPU_SHARED struct Row {
  Address param;
  Address grad;
  Address exp_avg;
  Address exp_avg_sq;
  uint64_t seed;
};

DS_XPU_SHARED struct Arguments {
  Table table;
  Row lone;
  AdamFactors factors;
};

template <class Storage>
DS_XPU_INLINE void adam(const Arguments& a) {
  using T = typename Storage::Type;
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  adam_pass<Storage>(a.factors, row, chunk, TensorIo<T>{chunk.template in<T>(row.grad)});
}

DS_XPU_KERNEL(adam_fp32, adam<Nearest<float>>)
DS_XPU_KERNEL(adam_fp16, adam<Nearest<Fp16>>)
DS_XPU_KERNEL(adam_bf16, adam<Nearest<Bf16>>)
DS_XPU_KERNEL(adam_bf16_stochastic, adam<Stochastic>)

// The same on a ZeRO partition, from the gradients as they lie to the model's weights.
DS_XPU_SHARED struct PartitionState {
  Address param;
  Address exp_avg;
  Address exp_avg_sq;
  uint64_t seed;
};

DS_XPU_SHARED struct PartitionArguments {
  Flat flat;
  PartitionState state;
  AdamFactors factors;
};

template <class Storage, class Grad>
DS_XPU_INLINE void partition_adam(const PartitionArguments& a) {
  const Chunk chunk = this_chunk(a.flat);
  adam_pass<Storage>(a.factors, a.state, chunk, PartitionIo<Grad>(a.flat, chunk));
}

// Named for the master's type, then the gradient's.
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_adam_fp32_fp32,
                     partition_adam<Nearest<float>, float>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_adam_fp32_fp16,
                     partition_adam<Nearest<float>, Fp16>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_adam_fp32_bf16,
                     partition_adam<Nearest<float>, Bf16>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_adam_bf16_fp32,
                     partition_adam<Stochastic, float>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_adam_bf16_bf16, partition_adam<Stochastic, Bf16>)
