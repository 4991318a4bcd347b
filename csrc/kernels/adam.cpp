// Adam and AdamW on any number of tensors in one launch.
#include "noise.hpp"
#include "tiles.hpp"

// The host folds the bias corrections into step_size and inverse_root_c2, in double precision.
struct Adam {
  Tiles tiles;
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float step_size, inverse_root_c2, eps;
  float l2_decay, lr_times_decay;
  uint32_t step;
};

template <class T, bool kStochastic>
DS_XPU_INLINE void adam(const Adam& a) {
  const Tile tile = this_tile(a.tiles);
  const T* grad = tile.in<T>(tile.row.grad);
  T* param = tile.in<T>(tile.row.param);
  T* exp_avg = tile.in<T>(tile.row.exp_avg);
  T* exp_avg_sq = tile.in<T>(tile.row.exp_avg_sq);

  const uint32_t key = noise_key(tile.row.seed, a.step, tile.start);

  // Eight elements and their noise are more than Arc's registers hold.
  constexpr int kWidth = kStochastic && !kSolo ? 4 : kPack<T>;
  tile.for_each<T, kWidth>([&](auto access, int at) {
    auto g = widen(access.read(grad + at));
    auto p = widen(access.read(param + at));
    auto m = widen(access.read(exp_avg + at));
    auto v = widen(access.read(exp_avg_sq + at));

    g += a.l2_decay * p;
    m = a.beta1 * m + a.one_minus_beta1 * g;
    v = a.beta2 * v + a.one_minus_beta2 * g * g;
    p -= a.step_size * m / (sycl::sqrt(v) * a.inverse_root_c2 + a.eps) + a.lr_times_decay * p;

    if constexpr (kStochastic) {
      const Noise<decltype(p)::size()> noise(key, uint32_t(tile.start) + at);
      access.write(param + at, to_bf16(p, noise.first()));
      access.write(exp_avg + at, to_bf16(m, noise.second()));
      access.write(exp_avg_sq + at, to_bf16(v, noise.third()));
    } else {
      access.write(param + at, narrow<T>(p));
      access.write(exp_avg + at, narrow<T>(m));
      access.write(exp_avg_sq + at, narrow<T>(v));
    }
  });
}

DS_XPU_KERNEL(adam_fp32, Adam, adam<float, false>)
DS_XPU_KERNEL(adam_fp16, Adam, adam<Fp16, false>)
DS_XPU_KERNEL(adam_bf16, Adam, adam<Bf16, false>)
DS_XPU_KERNEL(adam_bf16_stochastic, Adam, adam<Bf16, true>)
