// Lion on any number of tensors in one launch, or on a ZeRO partition.
#include "partition.hpp"
#include "storage.hpp"

DS_XPU_SHARED struct LionFactors {
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float lr;
  float lr_times_decay;
};

// `row` has the addresses of param and exp_avg.
template <class Storage, class Row, class Io>
DS_XPU_INLINE void lion_pass(const LionFactors& f, const Row& row, Chunk chunk, Io io,
                             uint32_t noise_key = 0) {
  using T = typename Storage::Type;
  T* param = chunk.in<T>(row.param);
  T* exp_avg = chunk.in<T>(row.exp_avg);

  const auto visit = [&](auto access, int at) {
    const auto p = widen(access.read(param + at));
    const auto m = widen(access.read(exp_avg + at));
    const auto g = io.gradient(access, at);

    // The sign of zero is zero, as in the paper. DeepSpeed's CUDA kernel takes it for -1.
    const auto direction = sycl::sign(f.beta1 * m + f.one_minus_beta1 * g);
    const auto change = f.lr * direction + f.lr_times_decay * finite(p);

    const Noise<decltype(access)::kSize> noise(noise_key, uint32_t(chunk.start) + at);
    const auto weights = Storage::round(p - change, noise.first());
    access.write(param + at, weights);
    access.write(exp_avg + at, Storage::round(f.beta2 * m + f.one_minus_beta2 * g, noise.second()));
    io.publish(at, weights);
  };
  chunk.for_each<Storage::kWidth>(visit, param, exp_avg, io.aligned_with_state());
}

DS_XPU_SHARED struct Row {
  Address param;
  Address grad;
  Address exp_avg;
};

DS_XPU_SHARED struct Arguments {
  Table table;
  Row lone;
  LionFactors factors;
};

template <class T>
DS_XPU_INLINE void lion(const Arguments& a) {
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  lion_pass<Nearest<T>>(a.factors, row, chunk, TensorIo<T>{chunk.template in<T>(row.grad)});
}

DS_XPU_KERNEL(lion_fp32, lion<float>)
DS_XPU_KERNEL(lion_fp16, lion<Fp16>)
DS_XPU_KERNEL(lion_bf16, lion<Bf16>)

// The same on a ZeRO partition, from the gradients as they lie to the model's weights.
DS_XPU_SHARED struct PartitionState {
  Address param;
  Address exp_avg;
  uint64_t seed;
};

DS_XPU_SHARED struct PartitionArguments {
  Flat flat;
  PartitionState state;
  LionFactors factors;
  uint32_t step;  // varies the rounding noise
};

template <class Storage, class Grad>
DS_XPU_INLINE void partition_lion(const PartitionArguments& a) {
  const Chunk chunk = this_chunk(a.flat);
  const uint32_t key = noise_key(a.state.seed, a.step, chunk.start);
  lion_pass<Storage>(a.factors, a.state, chunk, PartitionIo<Grad>(a.flat, chunk), key);
}

// Named for the master's type, then the gradient's.
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_lion_fp32_fp32,
                     partition_lion<Nearest<float>, float>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_lion_fp32_fp16,
                     partition_lion<Nearest<float>, Fp16>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_lion_fp32_bf16,
                     partition_lion<Nearest<float>, Bf16>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_lion_bf16_fp32,
                     partition_lion<Stochastic, float>)
DS_XPU_KERNEL_TAKING(PartitionArguments, partition_lion_bf16_bf16, partition_lion<Stochastic, Bf16>)
