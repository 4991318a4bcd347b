// Quantization groups, and the team of work-items that handles each.
#pragma once

#include "codes.hpp"

// One item's part in one group.
struct Share {
  uint32_t group;
  int lane, team_size;
  bool spare;  // past the last group: repeats it to keep the barrier whole, and writes nothing
};

template <class Visit>
DS_XPU_INLINE void for_each_share(const Groups& groups, Visit visit) {
  const uint32_t first = work_group_index() * groups.per_work_group;
  if constexpr (kCpuLayout) {
    const uint32_t end = sycl::min(first + groups.per_work_group, groups.number);
    for (uint32_t group = first; group < end; ++group) [[clang::always_inline]]
      visit(Share{group, 0, 1, false});
  } else {
    const uint32_t group = first + (item_index() >> groups.team_shift);
    const int team_size = 1 << groups.team_shift;
    const int lane = item_index() & (team_size - 1);
    const Share share{sycl::min(group, groups.number - 1), lane, team_size, group >= groups.number};
    [[clang::always_inline]] visit(share);
  }
}

// Calls visit(access, position) on the item's packs of a run, which its team takes in turns.
template <class Visit>
DS_XPU_INLINE void for_each_pack(const Share& share, int64_t size, bool aligned, Visit visit) {
  int64_t at = share.lane * kCodes;
  if (aligned || kCpuLayout)
    for (; at + kCodes <= size; at += share.team_size * kCodes) [[clang::always_inline]]
      visit(Whole<kCodes>{}, at);
  for (; at < size; at += share.team_size * kCodes) [[clang::always_inline]]
    visit(Partial<kCodes>{static_cast<int>(std::min<int64_t>(size - at, kCodes))}, at);
}

// A value is its code times the scale, plus the offset.
struct Params {
  float scale, offset;

  DS_XPU_INLINE Values decode(Values codes) const {
    return sycl::fma(codes, Values(scale), Values(offset));
  }
};

DS_XPU_INLINE Params read_params(const Groups& groups, uint64_t params, int64_t group) {
  const float* all = global<float>(params);
  return groups.symmetric ? Params{all[group], 0.0f} : Params{all[2 * group], all[2 * group + 1]};
}

DS_XPU_INLINE void write_params(const Groups& groups, uint64_t params, int64_t group, Params own) {
  float* all = global<float>(params);
  all[groups.symmetric ? group : 2 * group] = own.scale;
  if (!groups.symmetric) all[2 * group + 1] = own.offset;
}
