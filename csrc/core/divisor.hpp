// Division by a number that the host has prepared.
#pragma once

#include "kernel.hpp"

// Divides numbers below 2^31 by a multiplication, as GPUs have no integer divider.
DS_XPU_SHARED struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

// The same for numbers of any size, at several times the cost.
DS_XPU_SHARED struct LongDivisor {
  uint64_t value;
  uint64_t reciprocal;  // of the value, in units of 2^-64
};

DS_XPU_INLINE uint32_t divide(uint32_t number, Divisor by) {
  return uint64_t(number) * by.multiplier >> by.shift;
}

// Intel's compiler would divide 64-bit integers through doubles.
DS_XPU_INLINE uint64_t divide(uint64_t number, LongDivisor by) {
  const uint64_t at_most_one_short = sycl::mul_hi(number, by.reciprocal);
  return at_most_one_short + (number - at_most_one_short * by.value >= by.value);
}
