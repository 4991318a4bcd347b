// Packs: a few neighbouring elements, moved in one access and computed on in fp32.
#pragma once

#include "kernel.hpp"

DS_XPU_SHARED constexpr int32_t kPackBytes = 16;

template <int N>
using Floats = sycl::vec<float, N>;
template <int N>
using Bits = sycl::vec<uint32_t, N>;

// bf16 is kept as its 16 bits: SYCL's own type needs a device library, and so a second image.
using Bf16 = uint16_t;
using Fp16 = sycl::half;

// A pointer in global memory. Arguments carry addresses as integers, because a pointer inside a
// struct would be generic, and every access would first ask which memory it is in.
template <class T>
DS_XPU_INLINE T* global(uint64_t address) {
  return (T*)reinterpret_cast<typename sycl::decorated_global_ptr<T>::pointer>(address);
}

// GPUs need a pack on its own boundary. CPUs do not.
template <class T, int N>
constexpr int kPackAlignment = kCpuLayout ? sizeof(T) : std::min<int>(sizeof(T) * N, kPackBytes);

template <class T, int N>
DS_XPU_INLINE bool starts_pack(uint64_t address) {
  return address % kPackAlignment<T, N> == 0;
}

template <int N, class T>
DS_XPU_INLINE bool starts_pack(const T* address) {
  return starts_pack<T, N>(reinterpret_cast<uint64_t>(address));
}

// An access that is one aligned pack.
template <int N>
struct Whole {
  static constexpr int kSize = N;

  template <class T>
  struct [[gnu::packed, gnu::aligned(kPackAlignment<T, N>), gnu::may_alias]] Stored {
    sycl::vec<T, N> elements;
  };

  template <class T>
  DS_XPU_INLINE sycl::vec<T, N> read(const T* from) const {
    return reinterpret_cast<const Stored<T>*>(from)->elements;
  }
  template <class T>
  DS_XPU_INLINE void write(T* to, sycl::vec<T, N> values) const {
    reinterpret_cast<Stored<T>*>(to)->elements = values;
  }
  DS_XPU_INLINE Whole<N / 2> halved() const { return {}; }
};

// A write past a CPU's caches, which spares reading the line first. It must not straddle lines.
template <int N>
struct Uncached {
  static constexpr int kLineBytes = 64;

  template <class T>
  DS_XPU_INLINE void write(T* to, sycl::vec<T, N> values) const {
    using Words = uint32_t __attribute__((ext_vector_type(sizeof(values) / 4)));
    __builtin_nontemporal_store(sycl::bit_cast<Words>(values), reinterpret_cast<Words*>(to));
  }
};

// An access to the first `count` elements, one by one: a tail, or a misaligned pack. The rest of
// the pack repeats the last element, which leaves its minimum and maximum as they are.
template <int N>
struct Partial {
  static constexpr int kSize = N;
  int count;

  template <class T>
  DS_XPU_INLINE sycl::vec<T, N> read(const T* from) const {
    sycl::vec<T, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = from[sycl::min(i, count - 1)];
    return values;
  }
  template <class T>
  DS_XPU_INLINE void write(T* to, sycl::vec<T, N> values) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < count) to[i] = values[i];
  }
  DS_XPU_INLINE Partial<N / 2> halved() const { return {count / 2}; }
};

// Fills a pack from a loop that is not unrolled: an index known only at run time needs scratch.
template <class T, int N>
DS_XPU_INLINE void shift_in(sycl::vec<T, N>& values, T last) {
#pragma unroll
  for (int i = 1; i < N; ++i) values[i - 1] = values[i];
  values[N - 1] = last;
}

template <class T, int N>
DS_XPU_INLINE Floats<N> widen(sycl::vec<T, N> stored) {
  if constexpr (std::is_same_v<T, Bf16>)
    return sycl::bit_cast<Floats<N>>(stored.template convert<uint32_t>() << 16u);
  else
    return stored.template convert<float>();
}

template <int N>
DS_XPU_INLINE float sum_of(Floats<N> values) {
  if constexpr (N <= 2)
    return N == 1 ? values[0] : values[0] + values[N - 1];
  else
    return sum_of<N / 2>(Floats<N / 2>(values.lo()) + Floats<N / 2>(values.hi()));
}

// Drops the low 16 bits after adding `carry` to them.
template <int N>
DS_XPU_INLINE sycl::vec<Bf16, N> to_bf16(Floats<N> values, Bits<N> carry) {
  const auto bits = sycl::bit_cast<Bits<N>>(values);
  // A carry out of a NaN's mantissa would make it a zero.
  const auto magnitude = sycl::min(bits & 0x7fffffffu, Bits<N>(0x7fc00000u));
  return (((magnitude + carry) | (bits & 0x80000000u)) >> 16u).template convert<Bf16>();
}

// Rounds to nearest, ties to even.
template <class T, int N>
DS_XPU_INLINE sycl::vec<T, N> narrow(Floats<N> values) {
  if constexpr (std::is_same_v<T, Bf16>)
    return to_bf16(values, ((sycl::bit_cast<Bits<N>>(values) >> 16u) & 1u) + 0x7fffu);
  else
    return values.template convert<T>();
}
