// The lowest and highest value of a group, found on the stored bits without widening them.
//
// A float is a sign and a magnitude, so three integer extremes give both ends, and they keep the
// NaN that float comparisons would drop.
#pragma once

#include <limits>

#include "codes.hpp"
#include "team.hpp"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Either result will do for a NaN. A GPU has one instruction for fmin, and a CPU one for min.
template <class Float>
DS_XPU_INLINE Float lower(Float a, Float b) {
  return kSolo ? sycl::min(a, b) : sycl::fmin(a, b);
}
template <class Float>
DS_XPU_INLINE Float higher(Float a, Float b) {
  return kSolo ? sycl::max(a, b) : sycl::fmax(a, b);
}

template <class T>
class Range {
  using Unsigned = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Signed = std::make_signed_t<Unsigned>;
  // A register's worth, as the compiler's own vector: sycl::vec would be compared half by half.
  static constexpr int kLanes = kSolo ? kCodes : 2;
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

  // Infinite at both ends if any value of the team's is NaN or infinite.
  DS_XPU_INLINE Pair over_team(int team_size) const {
    const Unsigned least = extreme<false>(least_), most = extreme<true>(most_);
    const Signed most_signed = extreme<true>(most_signed_);
    const float low = value_of(Signed(most) < 0 ? most : least);
    const float high = value_of(most_signed >= 0 ? most_signed : least);
    const bool finite = sycl::fabs(low) < kInfinity && sycl::fabs(high) < kInfinity;
    const Pair mine = finite ? Pair{low, high} : Pair{-kInfinity, kInfinity};
    return reduce_over_team(mine, team_size, [](Pair a, Pair b) {
      return Pair{lower(a.first, b.first), higher(a.second, b.second)};
    });
  }

 private:
  template <bool kHighest, class Vector>
  DS_XPU_INLINE static auto extreme(Vector lanes) {
    if constexpr (std::is_integral_v<Vector>)
      return lanes;
    else
      return extreme<kHighest>(kHighest ? __builtin_elementwise_max(lanes.lo, lanes.hi)
                                        : __builtin_elementwise_min(lanes.lo, lanes.hi));
  }

  DS_XPU_INLINE static float value_of(Unsigned bits) {
    return widen(sycl::vec<T, 1>(sycl::bit_cast<T>(bits)))[0];
  }

  Lanes<Unsigned> least_ = std::numeric_limits<Unsigned>::max(), most_ = 0;
  Lanes<Signed> most_signed_ = std::numeric_limits<Signed>::min();
};
