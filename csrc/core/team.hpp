// A team is a run of neighbouring work-items, a power of two long, that share one reduction.
#pragma once

#include "kernel.hpp"

DS_XPU_SHARED constexpr int32_t kMaxItems = 256;

// Two numbers that are reduced together, for the price of one barrier.
struct Pair {
  float first, second;
};

// The value of the item whose lane differs from this one's by `distance`, a power of two.
template <class Value>
DS_XPU_INLINE Value from_other_lane(Value mine, int distance) {
  auto words = sycl::bit_cast<std::array<uint32_t, sizeof(Value) / 4>>(mine);
#pragma unroll
  for (uint32_t& word : words)
    word = sycl::permute_group_by_xor(this_item().get_sub_group(), word, distance);
  return sycl::bit_cast<Value>(words);
}

// Combines the values of `lanes` neighbours in a sub-group. The whole sub-group must call it.
template <class Value, class Combine>
DS_XPU_INLINE Value reduce_over_lanes(Value mine, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kSubGroupSize; distance *= 2)
    if (distance < lanes) mine = combine(mine, from_other_lane(mine, distance));
  return mine;
}

// Gives every item the combination of its team's values. The whole work-group must call it, once.
template <class Value, class Combine>
DS_XPU_INLINE Value reduce_over_team(Value mine, int team_size, Combine combine) {
  if constexpr (!kCpuLayout) {
    mine = reduce_over_lanes(mine, team_size, combine);
    if (team_size > kSubGroupSize) {
      static syclx::work_group_static<Value[kMaxItems / kSubGroupSize]> storage;
      Value* shared = &storage[0];
      const auto sub_group = this_item().get_sub_group();
      const int own = sub_group.get_group_linear_id();
      if (sub_group.leader()) shared[own] = mine;
      sycl::group_barrier(this_item().get_group());
      // Each lane takes the result of one of the team's sub-groups.
      const int members = unsigned(team_size) / kSubGroupSize;
      mine = shared[(own & -members) + (item_index() & (members - 1))];
      mine = reduce_over_lanes(mine, members, combine);
    }
  }
  return mine;
}
