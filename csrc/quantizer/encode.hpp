// Turning a group of values into codes and their Params, wherever the values come from.
#pragma once

#include "groups.hpp"
#include "range.hpp"

template <int kBits>
DS_XPU_INLINE Params params_for(Pair range, bool symmetric) {
  const auto [low, high] = range;
  // Halved first, so that the difference cannot overflow.
  float reach = symmetric ? sycl::fmax(-low, high) : high * 0.5f - low * 0.5f;
  // Codes run from -2^(bits-1) to one short of +2^(bits-1), so +reach itself comes back a step
  // low. A group of one repeated positive value gets twice the reach, and so comes back exactly.
  if (symmetric && low == high && low > 0 && low < kTooLargeToDouble) reach *= 2;
  const float scale = reach == 0 ? 1.0f : sycl::fmax(reach / (1 << (kBits - 1)), kSmallestScale);
  return {scale, symmetric ? 0.0f : high * 0.5f + low * 0.5f};
}

// Calls write(the group's codes, a function from values to codes), and writes the group's Params.
template <int kBits, class Write>
DS_XPU_INLINE void encode(const Encoded& out, const Share& share, Pair range, Write write) {
  if (share.spare) return;
  const Params params = params_for<kBits>(range, out.groups.symmetric);
  uint8_t* codes = global<uint8_t>(out.codes) + (share.group * out.groups.size >> (kBits == 4));
  const float multiplier = 1.0f / params.scale;
  if (out.groups.symmetric) [[clang::always_inline]]
    write(codes, [&](Values x) { return to_codes<kBits, false>(x * multiplier); });
  else [[clang::always_inline]]
    write(codes, [&](Values x) { return to_codes<kBits, true>((x - params.offset) * multiplier); });
  // Last, or Intel's compiler gives lane 0 a copy of the division above, which its thread runs too.
  if (share.lane == 0) write_params(out.groups, out.params, share.group, params);
}

template <class T>
DS_XPU_INLINE Pair held_range(const Share& share, const sycl::vec<T, kCodes> (&held)[kHeldPacks]) {
  Range<T> range;
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack) range.include(held[pack]);
  return range.over_team(share.team_size);
}

// reader(group) is a function from (access, position) to that group's packs. Each pack is read
// twice, for its range and for its codes; the second time finds it in the cache.
template <int kBits, class T, class Reader>
DS_XPU_INLINE void encode_streamed(const Encoded& out, bool aligned, Reader reader) {
  const int64_t size = out.groups.size;
  aligned = aligned && size % kCodes == 0;
  Pair range;
  bool range_known = false;
  for_each_share(out.groups, [&](const Share& share) {
    const auto read = reader(share.group);
    if (!range_known) {
      Range<T> own;
      for_each_pack(share, size, aligned,
                    [&](auto access, int64_t at) { own.include(read(access, at)); });
      range = own.over_team(share.team_size);
    }
    // A CPU has no other items to run while it waits for memory, so it finds the next group's
    // range while it encodes this one.
    const auto read_next = reader(sycl::min(share.group + 1, out.groups.number - 1));
    Range<T> next;
    encode<kBits>(out, share, range, [&](uint8_t* codes, auto code) {
      for_each_pack(share, size, aligned, [&](auto access, int64_t at) {
        if (kCpuLayout) next.include(read_next(access, at));
        write_codes<kBits>(access, codes, at, code(widen(read(access, at))));
      });
    });
    if constexpr (kCpuLayout) range = next.over_team(1), range_known = true;
  });
}
