// Lamb on one fp32 parameter, in three launches. The trust ratio never leaves the device.
#include "storage.hpp"
#include "team.hpp"

DS_XPU_SHARED struct Row {
  Address param;
  Address grad;
  Address exp_avg;
  Address exp_avg_sq;
  Address param_copy;  // receives the new parameter in the gradient's type, if given
};

DS_XPU_SHARED struct LambFactors {
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float eps_inside;
  float eps_outside;
  float decay;
  float inverse_grad_scale;
  float step_size;
  float min_ratio;
  float max_ratio;
};

DS_XPU_SHARED struct Arguments {
  Table table;
  Row lone;
  Address chunk_squares;  // a Pair for each chunk: the sums of squares of parameter and update
  Address ratio;
  int32_t chunks;
  LambFactors factors;
};

template <class Pack>
DS_XPU_INLINE Pack update(const LambFactors& f, Pack p, Pack m, Pack v) {
  return over_root<true>(m, v + f.eps_inside, 1.0f, f.eps_outside) + f.decay * finite(p);
}

DS_XPU_INLINE Pair sum_over_work_group(Pair mine) {
  return reduce_over_team(mine, item_count(), [](Pair a, Pair b) {
    return Pair{a.first + b.first, a.second + b.second};
  });
}

template <class Grad>
DS_XPU_INLINE void moments(const Arguments& a) {
  const LambFactors& f = a.factors;
  const Chunk chunk(work_group_index(), a.table.chunk_size, a.table.lone_size);
  const Grad* grad = chunk.in<Grad>(a.lone.grad);
  const float* param = chunk.in<float>(a.lone.param);
  float* exp_avg = chunk.in<float>(a.lone.exp_avg);
  float* exp_avg_sq = chunk.in<float>(a.lone.exp_avg_sq);

  Pair squares{0.0f, 0.0f};
  const auto visit = [&](auto access, int at) {
    const auto g = widen(access.read(grad + at)) * f.inverse_grad_scale;
    const auto p = access.read(param + at);
    const auto m = f.beta1 * access.read(exp_avg + at) + f.one_minus_beta1 * g;
    const auto v = f.beta2 * access.read(exp_avg_sq + at) + f.one_minus_beta2 * g * g;
    access.write(exp_avg + at, m);
    access.write(exp_avg_sq + at, v);

    const auto u = update(f, p, m, v);
    squares = {squares.first + sum_of(p * p), squares.second + sum_of(u * u)};
  };
  chunk.for_each<kPack<float>>(visit, param, grad, exp_avg, exp_avg_sq);

  const Pair total = sum_over_work_group(squares);
  if (item_index() == 0) global<Pair>(a.chunk_squares)[work_group_index()] = total;
}

// Runs as one work-group.
DS_XPU_INLINE void trust_ratio(const Arguments& a) {
  Pair mine{0.0f, 0.0f};
#pragma unroll 8
  for (int chunk = item_index(); chunk < a.chunks; chunk += item_count()) {
    const Pair squares = global<Pair>(a.chunk_squares)[chunk];
    mine = {mine.first + squares.first, mine.second + squares.second};
  }
  const auto [param_squares, update_squares] = sum_over_work_group(mine);
  const float ratio = sycl::sqrt(param_squares) / sycl::sqrt(update_squares);
  // Written out, because sycl::clamp would turn a NaN into a bound.
  const float clamped = ratio > a.factors.max_ratio   ? a.factors.max_ratio
                        : ratio < a.factors.min_ratio ? a.factors.min_ratio
                                                      : ratio;
  if (item_index() == 0)
    *global<float>(a.ratio) = param_squares == 0 || update_squares == 0 ? 1.0f : clamped;
}

template <class Copy>
DS_XPU_INLINE void apply(const Arguments& a) {
  const LambFactors& f = a.factors;
  const Chunk chunk(work_group_index(), a.table.chunk_size, a.table.lone_size);
  float* param = chunk.in<float>(a.lone.param);
  const float* exp_avg = chunk.in<float>(a.lone.exp_avg);
  const float* exp_avg_sq = chunk.in<float>(a.lone.exp_avg_sq);
  Copy* copy = chunk.in<Copy>(a.lone.param_copy);
  const float step_size = f.step_size * *global<float>(a.ratio);

  const auto visit = [&](auto access, int at) {
    auto p = access.read(param + at);
    p -= step_size * update(f, p, access.read(exp_avg + at), access.read(exp_avg_sq + at));
    access.write(param + at, p);
    if (a.lone.param_copy) access.write(copy + at, narrow<Copy>(p));
  };
  chunk.for_each<kPack<float>>(visit, param, exp_avg, exp_avg_sq, copy);
}

DS_XPU_KERNEL(lamb_moments_fp32, moments<float>)
DS_XPU_KERNEL(lamb_moments_fp16, moments<Fp16>)
DS_XPU_KERNEL(lamb_moments_bf16, moments<Bf16>)
DS_XPU_KERNEL(lamb_trust_ratio, trust_ratio)
DS_XPU_KERNEL(lamb_apply_fp32, apply<float>)
DS_XPU_KERNEL(lamb_apply_fp16, apply<Fp16>)
DS_XPU_KERNEL(lamb_apply_bf16, apply<Bf16>)
