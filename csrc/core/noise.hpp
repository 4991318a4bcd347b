// Noise for stochastic rounding: a hash of seed, step and element, so it has no state and does
// not depend on the device or the launch.
#pragma once

#include "pack.hpp"

// MurmurHash3's finalizer.
DS_XPU_SHARED constexpr uint32_t kFirstMultiplier = 0x85EBCA6B;
DS_XPU_SHARED constexpr uint32_t kSecondMultiplier = 0xC2B2AE35;
// Mixes both halves of a hash into a third draw.
DS_XPU_SHARED constexpr uint32_t kGoldenRatio = 0x9E3779B1;
// For 8-bit moments, where a hash for each element needs more registers than Arc A has left.
DS_XPU_SHARED constexpr uint32_t kElementsPerHash = 8;

template <class Word>
DS_XPU_INLINE Word scramble(Word x) {
  x = (x ^ (x >> 16u)) * kFirstMultiplier;
  x = (x ^ (x >> 13u)) * kSecondMultiplier;
  return x ^ (x >> 16u);
}

// One key serves a whole chunk, since no chunk straddles a multiple of 2^32 elements.
DS_XPU_INLINE uint32_t noise_key(uint64_t seed, uint32_t step, int64_t element) {
  uint32_t key = scramble(uint32_t(seed));
  key = scramble(key + uint32_t(seed >> 32));
  key = scramble(key + step);
  return scramble(key + uint32_t(element >> 32));
}

// Three uncorrelated draws of 16 bits for each element of the pack that starts at `element`.
// kSharing neighbours may share one hash and add a constant each. Every draw is still uniform.
template <int N, int kSharing = 1>
class Noise {
 public:
  DS_XPU_INLINE Noise(uint32_t key, uint32_t element) {
    // A pack starts at a multiple of N, so the exclusive or with i adds it.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      hash_[i] = element / kSharing ^ key ^ i / kSharing;
      offset_[i] = (N < kSharing ? element + i : i) % kSharing * kGoldenRatio;
    }
    hash_ = scramble(hash_);
  }

  DS_XPU_INLINE Bits<N> first() const { return (hash_ + offset_) >> 16u; }
  DS_XPU_INLINE Bits<N> second() const { return (hash_ + offset_) & 0xffffu; }
  DS_XPU_INLINE Bits<N> third() const { return (hash_ * kGoldenRatio + offset_) >> 16u; }

 private:
  Bits<N> hash_, offset_;
};
