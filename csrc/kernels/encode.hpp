// Turning a group of values into codes and their Params, wherever the values come from.
#pragma once

#include <limits>

#include "groups.hpp"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The lowest and highest value of a group: infinite if any value is NaN or infinite.
template <int N>
class Range {
 public:
  DS_XPU_INLINE void include(Values values) {
    if constexpr (N == 1) {
#pragma unroll
      for (int i = 0; i < kCodes; ++i) take(Floats<1>(values[i]));
    } else {
      take(values);
    }
  }

  DS_XPU_INLINE Pair over_team(int team_size) const {
    const auto lower = [](auto a, auto b) { return sycl::min(a, b); };
    const auto higher = [](auto a, auto b) { return sycl::max(a, b); };
    const bool finite = fold(poison_, [](auto a, auto b) { return a + b; }) == 0.0f;
    const Pair mine =
        finite ? Pair{fold(low_, lower), fold(high_, higher)} : Pair{-kInfinity, kInfinity};
    return reduce_over_team(mine, team_size, [&](Pair a, Pair b) {
      return Pair{lower(a.first, b.first), higher(a.second, b.second)};
    });
  }

 private:
  DS_XPU_INLINE void take(Floats<N> values) {
    low_ = sycl::min(low_, values);
    high_ = sycl::max(high_, values);
    poison_ += values * 0.0f;  // stays zero while all is finite
  }

  Floats<N> low_{kInfinity}, high_{-kInfinity}, poison_{0.0f};
};

// A GPU's lanes are its items, so one register will do. A CPU keeps a range for each SIMD lane.
using ItemRange = Range<kSolo ? kCodes : 1>;

template <int kBits>
class Encoder {
 public:
  DS_XPU_INLINE Encoder(Pair range, bool symmetric) {
    const auto [low, high] = range;
    // Halved first, so that the difference cannot overflow.
    float reach = symmetric ? sycl::max(-low, high) : high * 0.5f - low * 0.5f;
    // The top of the range has no code, so a constant that stood there would come back changed.
    if (symmetric && low == high && low > 0 && low < 0x1p127f) reach *= 2;
    // The floor keeps the multiplier finite.
    params_.scale = reach == 0 ? 1.0f : sycl::max(reach / kLevels, 0x1p-126f);
    params_.offset = symmetric ? 0.0f : high * 0.5f + low * 0.5f;
    multiplier_ = 1.0f / params_.scale;
  }

  DS_XPU_INLINE Params params() const { return params_; }

  template <class Access, class Index>
  DS_XPU_INLINE void write(Access access, uint8_t* codes, Index at, Values values) const {
    const Values scaled = (values - params_.offset) * multiplier_;
    write_codes<kBits>(access, codes, at,
                       sycl::min(sycl::max(scaled, Values(-kLevels)), Values(kLevels - 1)));
  }

 private:
  static constexpr float kLevels = 1 << (kBits - 1);
  Params params_;
  float multiplier_;
};

// Where encoded groups go.
struct Encoded {
  Groups groups;
  uint64_t codes, params;

  template <int kBits>
  DS_XPU_INLINE uint8_t* codes_of(int64_t group) const {
    return global<uint8_t>(codes) + (group * groups.size >> (kBits == 4));
  }

  template <int kBits>
  DS_XPU_INLINE Encoder<kBits> begin(const Share& share, const ItemRange& range) const {
    const Encoder<kBits> encoder(range.over_team(share.team_size), groups.symmetric);
    if (share.lane == 0 && !share.spare)
      write_params(groups, params, share.group, encoder.params());
    return encoder;
  }
};

template <int kBits>
DS_XPU_INLINE void encode_held(const Encoded& out, const Share& share, const HeldPacks& packs,
                               const Values (&values)[kHeldPacks]) {
  ItemRange range;
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack) range.include(values[pack]);
  const auto encoder = out.begin<kBits>(share, range);
  uint8_t* codes = out.codes_of<kBits>(share.group);
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack)
    if (packs.real[pack]) encoder.write(Whole<kCodes>{}, codes, packs.at[pack], values[pack]);
}

// Calls read(access, position) twice for each pack; the second time finds it in the cache.
template <int kBits, class Read>
DS_XPU_INLINE void encode_streamed(const Encoded& out, const Share& share, bool aligned,
                                   Read read) {
  uint8_t* codes = out.codes_of<kBits>(share.group);
  aligned = aligned && out.groups.size % kCodes == 0;
  const auto each_pack = [&](auto visit) {
    for_each_pack<kCodes>(out.groups.size, aligned, share.lane, share.team_size, visit);
  };
  ItemRange range;
  each_pack([&](auto access, int64_t at) { range.include(read(access, at)); });
  const auto encoder = out.begin<kBits>(share, range);
  if (share.spare) return;
  each_pack([&](auto access, int64_t at) { encoder.write(access, codes, at, read(access, at)); });
}
