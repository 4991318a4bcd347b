// Turning a group of values into codes and their Params, wherever the values come from.
#pragma once

#include "groups.hpp"
#include "range.hpp"

// A "held" kernel keeps a group in its team's registers, this many packs in each item. It serves
// groups that are aligned, whole packs, and small enough. "Streamed" kernels serve any.
constexpr int kHeldPacks = 4;

// Where encoded groups go.
struct Encoded {
  Groups groups;
  uint64_t codes, params;
};

template <int kBits>
DS_XPU_INLINE Params params_for(Pair range, bool symmetric) {
  const auto [low, high] = range;
  // Halved first, so that the difference cannot overflow.
  float reach = symmetric ? higher(-low, high) : high * 0.5f - low * 0.5f;
  // The top of the range has no code, so a constant that stood there would come back changed.
  if (symmetric && low == high && low > 0 && low < 0x1p127f) reach *= 2;
  // The floor keeps the scale's reciprocal finite.
  const float scale = reach == 0 ? 1.0f : higher(reach / (1 << (kBits - 1)), 0x1p-126f);
  return {scale, symmetric ? 0.0f : high * 0.5f + low * 0.5f};
}

// Writes the group's Params, then calls write(the group's codes, a function from values to codes).
template <int kBits, class Write>
DS_XPU_INLINE void encode(const Encoded& out, const Share& share, Pair range, Write write) {
  if (share.spare) return;
  const Params params = params_for<kBits>(range, out.groups.symmetric);
  if (share.lane == 0) write_params(out.groups, out.params, share.group, params);

  uint8_t* codes = global<uint8_t>(out.codes) + (share.group * out.groups.size >> (kBits == 4));
  const float multiplier = 1.0f / params.scale;
  constexpr float kBottom = -(1 << (kBits - 1)), kTop = -kBottom - 1;
  if (out.groups.symmetric) [[clang::always_inline]]
    write(codes,
          [&](Values values) { return to_codes<kBits>(lower(values * multiplier, Values(kTop))); });
  else [[clang::always_inline]]
    write(codes, [&](Values values) {
      return to_codes<kBits>(
          lower(higher((values - params.offset) * multiplier, Values(kBottom)), Values(kTop)));
    });
}

template <class T>
DS_XPU_INLINE Pair held_range(const Share& share, const sycl::vec<T, kCodes> (&held)[kHeldPacks]) {
  Range<T> range;
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack) range.include(held[pack]);
  return range.over_team(share.team_size);
}

// Calls read(access, position) twice for each pack; the second time finds it in the cache.
template <int kBits, class T, class Read>
DS_XPU_INLINE void encode_streamed(const Encoded& out, const Share& share, bool aligned,
                                   Read read) {
  aligned = aligned && out.groups.size % kCodes == 0;
  const auto each_pack = [&](auto visit) { for_each_pack(share, out.groups.size, aligned, visit); };
  Range<T> range;
  [[clang::always_inline]] each_pack(
      [&](auto access, int64_t at) { range.include(read(access, at)); });
  encode<kBits>(out, share, range.over_team(share.team_size), [&](uint8_t* codes, auto code) {
    [[clang::always_inline]] each_pack([&](auto access, int64_t at) {
      write_codes<kBits>(access, codes, at, code(widen(read(access, at))));
    });
  });
}
