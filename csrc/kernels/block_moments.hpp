// Adam's moments in 8 bits each, and the pass that decodes, updates and encodes them.
//
// An element has a 16-bit code, with the second moment in the high byte. A block has one 32-bit
// scale. Blocks cross tensors in a ZeRO partition, so one block may hold values of any sizes.
//
// Second moments keep the top bits of their floats, which is a logarithmic grid. Each block takes
// the finest one on which 255 codes span it. Nothing is clipped, so an outlier costs its
// neighbours precision but never makes one zero. Code 0 is exactly zero.
//
// A first moment is a signed multiple of its "unit", the power of two nearest the root of its
// second moment. Adam divides by that root, so all of a block's updates are equally precise.
//
// Both round stochastically, or decay by 0.1% a step would never reach the next code. All scaling
// is by powers of two, so decoded moments encode to the same values again.
#pragma once

#include "adam_update.hpp"
#include "block_moments.declared.hpp"
#include "team.hpp"

constexpr int kMomentPack = kPack<uint16_t>;
constexpr int kBlockLanes = kCpuLayout ? 1 : kBlockSize / kMomentPack;
constexpr int kPacksPerLane = kBlockSize / kBlockLanes / kMomentPack;
static_assert(kBlockLanes <= kSubGroupSize);

using Words = Bits<kMomentPack>;
using Moments = Floats<kMomentPack>;
using SignedWords = sycl::vec<int32_t, kMomentPack>;

struct BlockScale {
  uint32_t first;     // the grid point of the second moments' code 1
  uint32_t shift;     // how many low bits of a float the grid drops
  uint32_t exponent;  // the exponent field of the first moments' step, in units

  DS_XPU_INLINE static BlockScale unpack(uint32_t word) {
    return {word >> 16, word >> 8 & 0xff, word & 0xff};
  }
  DS_XPU_INLINE uint32_t pack() const { return first << 16 | shift << 8 | exponent; }
};

// Half the exponent field, left in its place. Adding 64 to that field gives the unit.
DS_XPU_INLINE Words half_exponent(Words second_moments) {
  return second_moments >> 1u & 0x3f800000u;
}

DS_XPU_INLINE void decode(Words codes, BlockScale scale, Moments& m, Moments& v) {
  const Words high = codes >> 8u;
  const Words bits = sycl::select((high + (scale.first - 1)) << scale.shift, Words(0), high == 0u);
  const auto steps = sycl::bit_cast<SignedWords>(codes << 24u) >> 24;
  const Words step = half_exponent(bits) + ((scale.exponent + 64 - 127) << 23);
  m = steps.convert<float>() * sycl::bit_cast<Moments>(step);
  v = sycl::bit_cast<Moments>(bits);
}

template <bool kHighest, int N>
DS_XPU_INLINE uint32_t extreme_of(Bits<N> words) {
  const auto pick = [](auto a, auto b) { return kHighest ? sycl::max(a, b) : sycl::min(a, b); };
  if constexpr (N == 2)
    return reduce_over_lanes(pick(uint32_t(words[0]), uint32_t(words[1])), kBlockLanes, pick);
  else
    return extreme_of<kHighest, N / 2>(pick(Bits<N / 2>(words.lo()), Bits<N / 2>(words.hi())));
}

// One item's packs of a block on their way into codes. All the block's lanes encode together.
class BlockEncoder {
 public:
  DS_XPU_INLINE void include(int pack, Moments m, Moments v, const Noise<kMomentPack>& noise) {
    // A live first moment keeps its second above zero, even if the square has underflowed.
    const Words least = sycl::min(sycl::bit_cast<Words>(m) & 0x7fffffffu, kLeastLiveBits);
    v_[pack] = sycl::max(sycl::min(sycl::bit_cast<Words>(v), kMostBits), least);
    m_[pack] = m;
    m_noise_[pack] = noise.second();
    v_noise_[pack] = noise.third();
  }

  // Calls write(pack, codes) on each pack.
  template <class Write>
  DS_XPU_INLINE BlockScale encode(Write write) {
    BlockScale scale = choose_grid();
    Words largest(0);
#pragma unroll
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      v_[pack] = (v_[pack] + (v_noise_[pack] << 16u >> (32 - scale.shift))) >> scale.shift;
      const Words inverse_unit = ((254u - 64) << 23) - half_exponent(v_[pack] << scale.shift);
      const Moments ratio = m_[pack] * sycl::bit_cast<Moments>(inverse_unit);
      m_[pack] = sycl::fmin(sycl::fmax(ratio, -kLargestCode), kLargestCode);
      largest = sycl::max(largest, sycl::bit_cast<Words>(m_[pack]) & 0x7fffffffu);
    }
    // The least power of two whose kLargestCode steps reach the largest ratio.
    constexpr uint32_t kRoundUp = (128u << 23) - 1 - sycl::bit_cast<uint32_t>(kLargestCode);
    scale.exponent =
        sycl::max(int32_t(extreme_of<true>(largest) + kRoundUp) >> 23, int32_t(kLeastExponent));

    const Moments per_step(sycl::bit_cast<float>((254 - scale.exponent) << 23));
#pragma unroll
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      // Floats near 768 have 14 bits after the point, with the signed code above them.
      const auto fixed = sycl::bit_cast<Words>(sycl::fma(m_[pack], per_step, Moments(768.0f)));
      const Words low = (fixed + (m_noise_[pack] >> 2u)) >> 14u & 0xffu;
      const auto high = sycl::max(sycl::bit_cast<SignedWords>(v_[pack] - (scale.first - 1)), 0);
      [[clang::always_inline]] write(pack, sycl::bit_cast<Words>(high) << 8u | low);
    }
    return scale;
  }

 private:
  DS_XPU_INLINE BlockScale choose_grid() const {
    // Taking 1 off makes a zero the largest word, which leaves it out of the minimum.
    Words lowest = v_[0] - 1u, highest = v_[0];
#pragma unroll
    for (int pack = 1; pack < kPacksPerLane; ++pack) {
      lowest = sycl::min(lowest, v_[pack] - 1u);
      highest = sycl::max(highest, v_[pack]);
    }
    const uint32_t low = extreme_of<false>(lowest) + 1, high = extreme_of<true>(highest);
    uint32_t shift = sycl::max(32 - sycl::clz(high - low), kLeastShift + 8) - 8;
    if (((high + (1 << shift) - 1) >> shift) - (low >> shift) > 254) ++shift;
    return {low >> shift, shift, 0};
  }

  Moments m_[kPacksPerLane];
  Words v_[kPacksPerLane], m_noise_[kPacksPerLane], v_noise_[kPacksPerLane];
};

// `row` has the addresses of param, moment_code and moment_scale, and the seed. The codes are
// aligned, and padded to whole blocks.
template <class Storage, class Row, class Outside>
DS_XPU_INLINE void adam8bit_pass(const AdamFactors& f, const Row& row, Chunk chunk,
                                 Outside outside) {
  using T = typename Storage::Type;
  constexpr int N = kMomentPack;
  T* param = chunk.in<T>(row.param);
  uint16_t* codes = chunk.in<uint16_t>(row.moment_code);
  uint32_t* scales = global<uint32_t>(row.moment_scale) + chunk.start / kBlockSize;
  const uint32_t key = noise_key(row.seed, f.step, chunk.start);

  // access_at(position) says how to reach the weights there.
  const auto update_block = [&](int start, auto access_at) {
    constexpr bool kWhole = std::is_same_v<decltype(access_at(0)), Whole<N>>;
    // An item past the last block only keeps its sub-group whole.
    const bool in_use = kWhole || (start & -kBlockSize) < chunk.size;
    const auto old_scale = BlockScale::unpack(in_use ? scales[unsigned(start) / kBlockSize] : 0);
    BlockEncoder encoder;
#pragma unroll
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      const int at = start + pack * N;
      const Noise<N> noise(key, uint32_t(chunk.start) + at);
      AdamValues<N> values{};
      if (kWhole || at < chunk.size) {
        const auto access = access_at(at);
        const auto stored = Whole<N>{}.read(codes + at);
        values.param = widen(access.read(param + at));
        const auto gradient = outside.gradient(access, at);
        decode(stored.template convert<uint32_t>(), old_scale, values.exp_avg, values.exp_avg_sq);
        values = adam_update(f, values, gradient);
        const auto weights = Storage::round(values.param, noise.first());
        access.write(param + at, weights);
        outside.publish(at, weights);
      }
      if constexpr (!kWhole) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          if (at + i >= chunk.size) values.exp_avg[i] = values.exp_avg_sq[i] = 0;
      }
      encoder.include(pack, values.exp_avg, values.exp_avg_sq, noise);
    }
    const BlockScale scale = encoder.encode([&](int pack, Words words) {
      if (in_use) Whole<N>{}.write(codes + start + pack * N, words.convert<uint16_t>());
    });
    if (in_use && start % kBlockSize == 0) scales[unsigned(start) / kBlockSize] = scale.pack();
  };

  const int own = item_index() * kPacksPerLane * N, round = item_count() * kPacksPerLane * N;
  const bool aligned = starts_pack<N>(param) && starts_pack<N>(outside.column());
  int done = 0;
#pragma unroll 1
  for (; aligned && done + round <= chunk.size; done += round) [[clang::always_inline]]
    update_block(done + own, [](int) { return Whole<N>{}; });
#pragma unroll 1
  for (; done < chunk.size; done += round) [[clang::always_inline]]
    update_block(done + own, [&](int at) { return Partial<N>{sycl::min(chunk.size - at, N)}; });
}
