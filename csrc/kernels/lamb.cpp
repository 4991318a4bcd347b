// Lamb on one fp32 parameter, in three launches. The trust ratio never leaves the device.
#include "team.hpp"
#include "tiles.hpp"

struct Lamb {
  Tiles tiles;
  uint64_t param_copy;    // the new parameter in the gradient's type, or 0
  uint64_t tile_squares;  // a Pair for each tile: the sums of squares of parameter and update
  uint64_t ratio;
  int32_t tile_count;
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float eps_inside, eps_outside, decay, inverse_grad_scale;
  float step_size, min_ratio, max_ratio;
};

template <class Pack>
DS_XPU_INLINE Pack update(const Lamb& a, Pack p, Pack m, Pack v) {
  return m / (sycl::sqrt(v + a.eps_inside) + a.eps_outside) + a.decay * p;
}

template <int N>
DS_XPU_INLINE float sum_of(Floats<N> values) {
  if constexpr (N <= 2)
    return N == 1 ? values[0] : values[0] + values[N - 1];
  else
    return sum_of<N / 2>(Floats<N / 2>(values.lo()) + Floats<N / 2>(values.hi()));
}

DS_XPU_INLINE Pair sum_over_work_group(Pair mine) {
  return reduce_over_team(mine, item_count(), [](Pair a, Pair b) {
    return Pair{a.first + b.first, a.second + b.second};
  });
}

template <class Grad>
DS_XPU_INLINE void moments(const Lamb& a) {
  const Tile tile = this_tile(a.tiles);
  const Grad* grad = tile.in<Grad>(tile.row.grad);
  const float* param = tile.in<float>(tile.row.param);
  float* exp_avg = tile.in<float>(tile.row.exp_avg);
  float* exp_avg_sq = tile.in<float>(tile.row.exp_avg_sq);

  Pair squares{0.0f, 0.0f};
  tile.for_each<float>([&](auto access, int at) {
    const auto g = widen(access.read(grad + at)) * a.inverse_grad_scale;
    const auto p = access.read(param + at);
    const auto m = a.beta1 * access.read(exp_avg + at) + a.one_minus_beta1 * g;
    const auto v = a.beta2 * access.read(exp_avg_sq + at) + a.one_minus_beta2 * g * g;
    access.write(exp_avg + at, m);
    access.write(exp_avg_sq + at, v);

    const auto u = update(a, p, m, v);
    squares = {squares.first + sum_of(p * p), squares.second + sum_of(u * u)};
  });

  const Pair total = sum_over_work_group(squares);
  if (item_index() == 0) global<Pair>(a.tile_squares)[work_group_index()] = total;
}

// Runs as one work-group.
DS_XPU_INLINE void trust_ratio(const Lamb& a) {
  Pair mine{0.0f, 0.0f};
#pragma unroll 8
  for (int tile = item_index(); tile < a.tile_count; tile += item_count()) {
    const Pair squares = global<Pair>(a.tile_squares)[tile];
    mine = {mine.first + squares.first, mine.second + squares.second};
  }
  const auto [param_squares, update_squares] = sum_over_work_group(mine);
  const float ratio = sycl::sqrt(param_squares) / sycl::sqrt(update_squares);
  // Written out, because sycl::clamp would turn a NaN into a bound.
  const float clamped = ratio > a.max_ratio   ? a.max_ratio
                        : ratio < a.min_ratio ? a.min_ratio
                                              : ratio;
  if (item_index() == 0)
    *global<float>(a.ratio) = param_squares == 0 || update_squares == 0 ? 1.0f : clamped;
}

template <class Copy>
DS_XPU_INLINE void apply(const Lamb& a) {
  const Tile tile = this_tile(a.tiles);
  float* param = tile.in<float>(tile.row.param);
  const float* exp_avg = tile.in<float>(tile.row.exp_avg);
  const float* exp_avg_sq = tile.in<float>(tile.row.exp_avg_sq);
  const float step_size = a.step_size * *global<float>(a.ratio);

  const auto visit = [&](auto access, int at) {
    auto p = access.read(param + at);
    p -= step_size * update(a, p, access.read(exp_avg + at), access.read(exp_avg_sq + at));
    access.write(param + at, p);
    if (a.param_copy) access.write(tile.in<Copy>(a.param_copy) + at, narrow<Copy>(p));
  };
  tile.for_each<float>(visit, starts_pack<Copy, kPack<float>>(a.param_copy));
}

DS_XPU_KERNEL(lamb_moments_fp32, Lamb, moments<float>)
DS_XPU_KERNEL(lamb_moments_fp16, Lamb, moments<Fp16>)
DS_XPU_KERNEL(lamb_moments_bf16, Lamb, moments<Bf16>)
DS_XPU_KERNEL(lamb_trust_ratio, Lamb, trust_ratio)
DS_XPU_KERNEL(lamb_apply_fp32, Lamb, apply<float>)
DS_XPU_KERNEL(lamb_apply_fp16, Lamb, apply<Fp16>)
DS_XPU_KERNEL(lamb_apply_bf16, Lamb, apply<Bf16>)
