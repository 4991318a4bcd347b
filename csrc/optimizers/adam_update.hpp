// Adam's arithmetic, and its pass over a chunk whose moments are stored like the weights.
#pragma once

#include "storage.hpp"

DS_XPU_SHARED struct AdamFactors {
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float step_size;        // lr over the first moment's bias correction
  float inverse_root_c2;  // of the second moment's bias correction
  float eps;
  float l2_decay;
  float lr_times_decay;
  uint32_t step;  // varies the rounding noise
};

template <int N>
struct AdamValues {
  Floats<N> param, exp_avg, exp_avg_sq;
};

template <bool kExact, int N>
DS_XPU_INLINE AdamValues<N> adam_update(const AdamFactors& f, AdamValues<N> old, Floats<N> g) {
  const auto decaying = finite(old.param);
  g = multiply_add(f.l2_decay, decaying, g);
  const auto m = multiply_add(f.beta1, old.exp_avg, f.one_minus_beta1 * g);
  const auto v = multiply_add(f.beta2, old.exp_avg_sq, f.one_minus_beta2 * g * g);
  const auto update = over_root<kExact>(f.step_size * m, v, f.inverse_root_c2, f.eps);
  return {old.param - multiply_add(f.lr_times_decay, decaying, update), m, v};
}

// `row` has the addresses of param, exp_avg and exp_avg_sq, and the seed.
template <class Storage, class Row, class Io>
DS_XPU_INLINE void adam_pass(const AdamFactors& f, const Row& row, Chunk chunk, Io io) {
  using T = typename Storage::Type;
  T* param = chunk.in<T>(row.param);
  T* exp_avg = chunk.in<T>(row.exp_avg);
  T* exp_avg_sq = chunk.in<T>(row.exp_avg_sq);
  const uint32_t key = noise_key(row.seed, f.step, chunk.start);

  const auto visit = [&](auto access, int at) {
    constexpr int N = decltype(access)::kSize;
    const AdamValues<N> old{widen(access.read(param + at)), widen(access.read(exp_avg + at)),
                            widen(access.read(exp_avg_sq + at))};
    const auto updated = adam_update<Storage::kExact>(f, old, io.gradient(access, at));

    const Noise<N> noise(key, uint32_t(chunk.start) + at);
    const auto weights = Storage::round(updated.param, noise.first());
    access.write(param + at, weights);
    access.write(exp_avg + at, Storage::round(updated.exp_avg, noise.second()));
    access.write(exp_avg_sq + at, Storage::round(updated.exp_avg_sq, noise.third()));
    io.publish(at, weights);
  };
  chunk.for_each<Storage::kWidth>(visit, param, exp_avg, exp_avg_sq, io.aligned_with_state());
}
