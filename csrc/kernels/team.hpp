// A team is a run of neighbouring work-items, a power of two long, that share one reduction.
#pragma once

#include "kernel.hpp"

constexpr int kMaxItems = 256;

// Two numbers that are reduced together, for the price of one barrier.
struct Pair {
  float first, second;
};

// Gives every item the combination of its team's values. The whole work-group must call it, once.
template <class Combine>
DS_XPU_INLINE Pair reduce_over_team(Pair mine, int team_size, Combine combine) {
  if constexpr (!kSolo) {
    const auto sub_group = this_item().get_sub_group();
    const auto combine_lanes = [&](int lanes) {
#pragma unroll
      for (int distance = 1; distance < kSubGroupSize; distance *= 2)
        if (distance < lanes)
          mine = combine(mine, {sycl::permute_group_by_xor(sub_group, mine.first, distance),
                                sycl::permute_group_by_xor(sub_group, mine.second, distance)});
    };
    [[clang::always_inline]] combine_lanes(team_size);

    if (team_size > kSubGroupSize) {
      static syclx::work_group_static<Pair[kMaxItems / kSubGroupSize]> storage;
      Pair* shared = &storage[0];
      const int own = sub_group.get_group_linear_id();
      if (sub_group.leader()) shared[own] = mine;
      sycl::group_barrier(this_item().get_group());
      // Each lane takes the result of one of the team's sub-groups.
      const int members = unsigned(team_size) / kSubGroupSize;
      mine = shared[(own & -members) + (item_index() & (members - 1))];
      [[clang::always_inline]] combine_lanes(members);
    }
  }
  return mine;
}
