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
  float reach = symmetric ? sycl::fmax(-low, high) : high * 0.5f - low * 0.5f;
  // The top of the range has no code, so a constant that stood there would come back changed.
  if (symmetric && low == high && low > 0 && low < 0x1p127f) reach *= 2;
  // The floor keeps the scale's reciprocal finite.
  const float scale = reach == 0 ? 1.0f : sycl::fmax(reach / (1 << (kBits - 1)), 0x1p-126f);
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
  if (out.groups.symmetric) [[clang::always_inline]]
    write(codes, [&](Values x) { return to_codes<kBits, false>(x * multiplier); });
  else [[clang::always_inline]]
    write(codes, [&](Values x) { return to_codes<kBits, true>((x - params.offset) * multiplier); });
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
    // A CPU has no other items to hide memory's latency, so it ranges the next group meanwhile.
    const auto read_next = reader(sycl::min(share.group + 1, out.groups.count - 1));
    Range<T> next;
    encode<kBits>(out, share, range, [&](uint8_t* codes, auto code) {
      for_each_pack(share, size, aligned, [&](auto access, int64_t at) {
        if (kSolo) next.include(read_next(access, at));
        write_codes<kBits>(access, codes, at, code(widen(read(access, at))));
      });
    });
    if constexpr (kSolo) range = next.over_team(1), range_known = true;
  });
}
