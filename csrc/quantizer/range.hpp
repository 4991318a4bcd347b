// The lowest and highest value of a group, found on the stored bits without widening them.
//
// A float is a sign and a magnitude, so three integer extremes give both ends, and they keep the
// NaN that float comparisons would drop.
#pragma once

#include <limits>

#include "codes.hpp"
#include "team.hpp"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Infinite at both ends if any item's own range is NaN or infinite at either.
DS_XPU_INLINE Pair team_range(Pair own, int team_size) {
  const bool finite = sycl::fabs(own.first) < kInfinity && sycl::fabs(own.second) < kInfinity;
  const Pair mine = finite ? own : Pair{-kInfinity, kInfinity};
  return reduce_over_team(mine, team_size, [](Pair a, Pair b) {
    return Pair{sycl::fmin(a.first, b.first), sycl::fmax(a.second, b.second)};
  });
}

template <class T>
class Range {
  using Unsigned = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Signed = std::make_signed_t<Unsigned>;
  // A register's worth, as the compiler's own vector: sycl::vec would be compared half by half.
  static constexpr int kLanes = kCpuLayout ? kCodes : 2;
  template <class Integer>
  using Lanes = Integer __attribute__((ext_vector_type(kLanes)));

 public:
  DS_XPU_INLINE void include(sycl::vec<T, kCodes> pack) {
    const auto registers = sycl::bit_cast<std::array<Lanes<Unsigned>, kCodes / kLanes>>(pack);
#pragma unroll
    for (const auto bits : registers) {
      least_ = __builtin_elementwise_min(least_, bits);
      most_ = __builtin_elementwise_max(most_, bits);
      most_signed_ = __builtin_elementwise_max(most_signed_, sycl::bit_cast<Lanes<Signed>>(bits));
    }
  }

  DS_XPU_INLINE Pair over_team(int team_size) const {
    const Unsigned least = extreme<false>(least_), most = extreme<true>(most_);
    const Signed most_signed = extreme<true>(most_signed_);
    const float low = value_of(Signed(most) < 0 ? most : least);
    const float high = value_of(most_signed >= 0 ? most_signed : least);
    return team_range({low, high}, team_size);
  }

 private:
  template <int kDistance, class Vector, int... kLane>
  DS_XPU_INLINE static Vector swapped(Vector lanes, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(lanes, lanes, (kLane ^ kDistance)...);
  }

  template <bool kHighest, int kDistance = kLanes / 2, class Vector>
  DS_XPU_INLINE static auto extreme(Vector lanes) {
    if constexpr (kDistance == 0) {
      // Every lane now holds the extreme. Reading lane 0 would make the CPU's compiler redo the
      // whole reduction in scalars.
      return lanes[1];
    } else {
      const Vector other = swapped<kDistance>(lanes, std::make_integer_sequence<int, kLanes>());
      return extreme<kHighest, kDistance / 2>(kHighest ? __builtin_elementwise_max(lanes, other)
                                                       : __builtin_elementwise_min(lanes, other));
    }
  }

  DS_XPU_INLINE static float value_of(Unsigned bits) {
    return widen(sycl::vec<T, 1>(sycl::bit_cast<T>(bits)))[0];
  }

  Lanes<Unsigned> least_ = std::numeric_limits<Unsigned>::max(), most_ = 0;
  Lanes<Signed> most_signed_ = std::numeric_limits<Signed>::min();
};
