// Noise for stochastic rounding: a hash of seed, step and element, so it has no state and does
// not depend on the device or the launch. Mirrored by ds_xpu/ops/fallback/noise.py.
#pragma once

#include "pack.hpp"

// MurmurHash3's finalizer.
template <class Word>
DS_XPU_INLINE Word scramble(Word x) {
  x = (x ^ (x >> 16u)) * 0x85ebca6bu;
  x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
  return x ^ (x >> 16u);
}

// Three independent draws of 16 bits for each element of the pack that starts at `element`.
template <int N>
struct Noise {
  Bits<N> first, second, third;

  DS_XPU_INLINE Noise(uint64_t seed, uint32_t step, int64_t element) {
    const uint32_t key = scramble(scramble(uint32_t(seed)) + step);
    const uint32_t upper_key =
        scramble(scramble(uint32_t(seed >> 32) ^ key) + uint32_t(element >> 32));
    Bits<N> index;
#pragma unroll
    for (int i = 0; i < N; ++i) index[i] = uint32_t(element) + i;
    const Bits<N> hash = scramble(index ^ key);
    const Bits<N> rehash = scramble(hash + upper_key);
    first = rehash >> 16u;
    second = rehash & 0xffffu;
    third = hash >> 16u;
  }
};
