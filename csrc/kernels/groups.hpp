// Quantization groups, and the team of work-items that handles each.
#pragma once

#include "codes.hpp"
#include "team.hpp"

// Mirrored by ds_xpu/ops/groups.py.
struct Groups {
  int64_t size;
  int32_t count;
  int32_t team_shift;      // a team has 2^team_shift items
  int32_t per_work_group;  // on a GPU, one for each team
  int32_t symmetric;
};

// One item's part in one group.
struct Share {
  int64_t group;
  int lane, team_size;
  bool spare;  // past the last group: repeats it to keep the barrier whole, and writes nothing
};

template <class Visit>
DS_XPU_INLINE void for_each_share(const Groups& groups, Visit visit) {
  const int64_t first = work_group_index() * groups.per_work_group;
  if constexpr (kSolo) {
    const int64_t end = std::min<int64_t>(first + groups.per_work_group, groups.count);
    for (int64_t group = first; group < end; ++group) [[clang::always_inline]]
      visit(Share{group, 0, 1, false});
  } else {
    const int64_t group = first + (item_index() >> groups.team_shift);
    const int team_size = 1 << groups.team_shift;
    [[clang::always_inline]] visit(Share{std::min<int64_t>(group, groups.count - 1),
                                         item_index() & (team_size - 1), team_size,
                                         group >= groups.count});
  }
}

// A value is its code times the scale, plus the offset.
struct Params {
  float scale, offset;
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

// A "held" kernel keeps an item's whole share in registers, with all its loads in flight at once.
// It serves aligned groups of whole packs that a team can hold; "streamed" kernels serve the rest.
constexpr int kHeldPacks = 4;

struct HeldPacks {
  int at[kHeldPacks];
  bool real[kHeldPacks];

  // A pack past the end repeats the last, which spares the loads a branch.
  DS_XPU_INLINE HeldPacks(const Share& share, int size) {
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack) {
      const int position = (pack * share.team_size + share.lane) * kCodes;
      at[pack] = sycl::min(position, size - kCodes);
      real[pack] = position < size && !share.spare;
    }
  }
};
