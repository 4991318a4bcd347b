// Lion's pass over a chunk.
#pragma once

#include "lion_update.declared.hpp"
#include "storage.hpp"

// `row` has the addresses of param and exp_avg.
template <class Storage, class Row, class Outside>
DS_XPU_INLINE void lion_pass(const LionFactors& f, const Row& row, Chunk chunk, Outside outside,
                             uint32_t noise_key = 0) {
  using T = typename Storage::Type;
  T* param = chunk.in<T>(row.param);
  T* exp_avg = chunk.in<T>(row.exp_avg);

  const auto visit = [&](auto access, int at) {
    const auto p = widen(access.read(param + at));
    const auto m = widen(access.read(exp_avg + at));
    const auto g = outside.gradient(access, at);

    // The sign of zero is zero, as in the paper. DeepSpeed's CUDA kernel takes it for -1.
    const auto direction = sycl::sign(f.beta1 * m + f.one_minus_beta1 * g);
    const auto change = f.lr * direction + f.lr_times_decay * finite(p);

    const Noise<decltype(access)::kSize> noise(noise_key, uint32_t(chunk.start) + at);
    const auto weights = Storage::round(p - change, noise.first());
    access.write(param + at, weights);
    access.write(exp_avg + at, Storage::round(f.beta2 * m + f.one_minus_beta2 * g, noise.second()));
    outside.publish(at, weights);
  };
  chunk.for_each<Storage::kWidth>(visit, param, exp_avg, outside.column());
}
