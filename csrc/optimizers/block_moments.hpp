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
//
// Checkpoints hold this form: a change needs a new format version and a migration.
#pragma once

#include "adam_update.hpp"
#include "team.hpp"

DS_XPU_SHARED constexpr int32_t kBlockSize = 128;
// A second moment's finest grid has 2^(23 - 15) steps in each power of two. The coarsest has one.
DS_XPU_SHARED constexpr uint32_t kLeastShift = 15;
// The bits of 2^-126 and of 2^127, between which a second moment in use is kept.
DS_XPU_SHARED constexpr uint32_t kLeastLiveBits = 0x800000;
DS_XPU_SHARED constexpr uint32_t kMostBits = 0x7f000000;
// A first moment's codes run to this either way, and so does its ratio to its unit.
DS_XPU_SHARED constexpr float kLargestCode = 127.0f;
// The exponent field of the smallest step between first moments' codes, 2^-30 of their unit.
DS_XPU_SHARED constexpr uint32_t kLeastExponent = 97;

constexpr int kMomentPack = kPack<uint16_t>;
constexpr int kBlockLanes = kCpuLayout ? 1 : kBlockSize / kMomentPack;
constexpr int kPacksPerLane = kBlockSize / kBlockLanes / kMomentPack;
static_assert(kBlockLanes <= kSubGroupSize);

using Words = Bits<kMomentPack>;
using Moments = Floats<kMomentPack>;
template <int N>
using Signed = sycl::vec<int32_t, N>;
template <int N>
using MomentNoise = Noise<N, kElementsPerHash>;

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
template <int N>
DS_XPU_INLINE Bits<N> half_exponent(Bits<N> second_moments) {
  return second_moments >> 1u & 0x3f800000u;
}

template <int N>
DS_XPU_INLINE void decode(Bits<N> codes, BlockScale scale, Floats<N>& m, Floats<N>& v) {
  const Bits<N> high = codes >> 8u;
  Bits<N> bits = (high + (scale.first - 1)) << scale.shift;
#pragma unroll
  for (int i = 0; i < N; ++i) bits[i] = high[i] ? bits[i] : 0;
  const Signed<N> steps = sycl::bit_cast<Signed<N>>(codes << 24u) >> 24;
  const Bits<N> step = half_exponent(bits) + ((scale.exponent + 64 - 127) << 23);
  m = steps.template convert<float>() * sycl::bit_cast<Floats<N>>(step);
  v = sycl::bit_cast<Floats<N>>(bits);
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
  DS_XPU_INLINE void include(int pack, Moments m, Moments v,
                             const MomentNoise<kMomentPack>& noise) {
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
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      // Floats near 768 have 14 bits after the point, with the signed code above them.
      const auto fixed = sycl::bit_cast<Words>(sycl::fma(m_[pack], per_step, Moments(768.0f)));
      const Words low = ((fixed << 2u) + m_noise_[pack]) >> 16u & 0xffu;
      const Words above_first = v_[pack] - (scale.first - 1);
      const auto high = sycl::max(sycl::bit_cast<Signed<kMomentPack>>(above_first), 0);
      [[clang::always_inline]] write(pack, sycl::bit_cast<Words>(high) << 8u | low);
    }
    return scale;
  }

 private:
  DS_XPU_INLINE BlockScale choose_grid() const {
    // Taking 1 off makes a zero the largest word, which leaves it out of the minimum.
    Words lowest = v_[0] - 1u, highest = v_[0];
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
template <class Storage, class Row, class Io>
DS_XPU_INLINE void adam8bit_pass(const AdamFactors& f, const Row& row, Chunk chunk, Io io) {
  using T = typename Storage::Type;
  constexpr int N = kMomentPack;
  T* param = chunk.in<T>(row.param);
  uint16_t* codes = chunk.in<uint16_t>(row.moment_code);
  uint32_t* scales = global<uint32_t>(row.moment_scale) + chunk.start / kBlockSize;
  const uint32_t key = noise_key(row.seed, f.step, chunk.start);

  // Updates the weights at `at`, and returns their moments, which only a whole block can store.
  const auto update = [&](auto access, int at, BlockScale old_scale) {
    constexpr int kSize = decltype(access)::kSize;
    const auto stored = access.read(codes + at);
    AdamValues<kSize> old{widen(access.read(param + at))};
    const auto gradient = io.gradient(access, at);
    decode(stored.template convert<uint32_t>(), old_scale, old.exp_avg, old.exp_avg_sq);
    const auto updated = adam_update</*kExact=*/false>(f, old, gradient);
    const MomentNoise<kSize> noise(key, uint32_t(chunk.start) + at);
    const auto weights = Storage::round(updated.param, noise.first());
    access.write(param + at, weights);
    io.publish(at, weights);
    return updated;
  };

  // For a tail or a misaligned tensor. The moments of a last block's padding stay zero.
  const auto update_singly = [&](int at, BlockScale old_scale) {
    AdamValues<N> values{};
#pragma unroll 1
    for (int element = at; element < at + N; ++element) {
      AdamValues<1> one{};
      if (element < chunk.size) [[clang::always_inline]]
        one = update(Whole<1>{}, element, old_scale);
      shift_in<float>(values.exp_avg, one.exp_avg[0]);
      shift_in<float>(values.exp_avg_sq, one.exp_avg_sq[0]);
    }
    return values;
  };

  const auto update_block = [&](int start, auto whole) {
    // An item past the last block only keeps its sub-group whole.
    const bool in_use = whole || (start & -kBlockSize) < chunk.size;
    const auto old_scale = BlockScale::unpack(in_use ? scales[unsigned(start) / kBlockSize] : 0);
    BlockEncoder encoder;
    for (int pack = 0; pack < kPacksPerLane; ++pack) [[clang::always_inline]] {
      const int at = start + pack * N;
      const auto values = whole ? update(Whole<N>{}, at, old_scale) : update_singly(at, old_scale);
      const MomentNoise<N> noise(key, uint32_t(chunk.start) + at);
      encoder.include(pack, values.exp_avg, values.exp_avg_sq, noise);
    }
    const BlockScale scale = encoder.encode([&](int pack, Words words) {
      if (in_use) Whole<N>{}.write(codes + start + pack * N, words.convert<uint16_t>());
    });
    if (in_use && start % kBlockSize == 0) scales[unsigned(start) / kBlockSize] = scale.pack();
  };

  const int own = item_index() * kPacksPerLane * N, round = item_count() * kPacksPerLane * N;
  const bool aligned = starts_pack<N>(param) && starts_pack<N>(io.aligned_with_state());
  int done = 0;
#pragma unroll 1
  for (; aligned && done + round <= chunk.size; done += round) [[clang::always_inline]]
    update_block(done + own, std::true_type{});
#pragma unroll 1
  for (; done < chunk.size; done += round) [[clang::always_inline]]
    update_block(done + own, std::false_type{});
}
