// How an optimizer's tensors are read and written, apart from any optimizer's arithmetic.
#pragma once

#include "noise.hpp"
#include "table.hpp"

// Values kept as T and rounded to nearest.
template <class T>
struct Nearest {
  using Type = T;
  static constexpr int kWidth = kPack<T>;
  static constexpr bool kExact = true;

  template <int N>
  DS_XPU_INLINE static sycl::vec<T, N> round(Floats<N> values, Bits<N> /*noise*/) {
    return narrow<T>(values);
  }
};

// Values kept as bf16 and rounded up or down at random, which is right on average.
struct Stochastic {
  using Type = Bf16;
  // Eight elements and their noise are more than Arc's registers hold.
  static constexpr int kWidth = kCpuLayout ? kPack<Bf16> : 4;
  static constexpr bool kExact = false;

  template <int N>
  DS_XPU_INLINE static sycl::vec<Bf16, N> round(Floats<N> values, Bits<N> noise) {
    return to_bf16(values, noise);
  }
};

// Reads the gradient of one tensor. Its weights are updated in place, so there is no copy to write.
template <class Grad>
struct TensorIo {
  const Grad* grad;

  DS_XPU_INLINE const Grad* aligned_with_state() const { return grad; }
  template <class Access>
  DS_XPU_INLINE auto gradient(Access access, int at) const {
    return widen(access.read(grad + at));
  }
  template <class Stored>
  DS_XPU_INLINE void publish(int /*at*/, Stored /*weights*/) const {}
};

// a * b + c. No compiler fuses the two across SYCL's vector operators, and a GPU would wait for
// both.
template <int N>
DS_XPU_INLINE Floats<N> multiply_add(float a, Floats<N> b, Floats<N> c) {
  if constexpr (kCpuLayout) return a * b + c;
#pragma unroll
  for (int i = 0; i < N; ++i) c[i] = sycl::fma(a, float(b[i]), float(c[i]));
  return c;
}

// x / (sqrt(y) * scale + offset). Arc A-series emulates an exact root or quotient in about 80
// instructions. So where results round at random anyway, a GPU takes its hardware's rough ones.
template <bool kExact, int N>
DS_XPU_INLINE Floats<N> over_root(Floats<N> x, Floats<N> y, float scale, float offset) {
  if constexpr (kCpuLayout || kExact) return x / (sycl::sqrt(y) * scale + offset);
#pragma unroll
  for (int i = 0; i < N; ++i)
    x[i] = sycl::native::divide(float(x[i]), sycl::native::sqrt(float(y[i])) * scale + offset);
  return x;
}

// Weight decay takes this of a weight, so that an infinite one, as in a mask, does not become NaN.
template <int N>
DS_XPU_INLINE Floats<N> finite(Floats<N> values) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  return sycl::fmin(sycl::fmax(values, -kLargest), kLargest);
}
