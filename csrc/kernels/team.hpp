// A team is a run of neighbouring work-items, a power of two long, that share one reduction.
#pragma once

#include "kernel.hpp"

constexpr int kMaxSubGroups = 64;

// Two numbers that are reduced together, for the price of one barrier.
struct Pair {
  float first, second;
};

// Gives every item the combination of its team's values. The whole work-group must call it, once.
template <class Combine>
DS_XPU_INLINE Pair reduce_over_team(Pair mine, int team_size, Combine combine) {
  if constexpr (!kSolo) {
    const auto sub_group = this_item().get_sub_group();
    const int width = sub_group.get_max_local_range()[0];
    for (int distance = 1; distance < sycl::min(team_size, width); distance *= 2)
      mine = combine(mine, {sycl::permute_group_by_xor(sub_group, mine.first, distance),
                            sycl::permute_group_by_xor(sub_group, mine.second, distance)});

    if (team_size > width) {
      static syclx::work_group_static<Pair[kMaxSubGroups]> storage;
      Pair* shared = &storage[0];
      const int own = sub_group.get_group_linear_id();
      if (sub_group.leader()) shared[own] = mine;
      sycl::group_barrier(this_item().get_group());
      const int members = team_size >> sycl::ctz(width);
      const int first = own & -members;
      mine = shared[first];
      for (int member = 1; member < members; ++member) mine = combine(mine, shared[first + member]);
    }
  }
  return mine;
}
