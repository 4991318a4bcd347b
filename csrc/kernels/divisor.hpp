// Division by a number that the host has prepared.
#pragma once

#include "divisor.declared.hpp"
#include "kernel.hpp"

DS_XPU_INLINE uint32_t divide(uint32_t number, Divisor by) {
  return uint64_t(number) * by.multiplier >> by.shift;
}

// Intel's compiler would divide 64-bit integers through doubles.
DS_XPU_INLINE uint64_t divide(uint64_t number, LongDivisor by) {
  const uint64_t at_most_one_short = sycl::mul_hi(number, by.reciprocal);
  return at_most_one_short + (number - at_most_one_short * by.value >= by.value);
}
