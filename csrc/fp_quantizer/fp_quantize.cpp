// Group-wise quantization to small floats.
#include "encode.hpp"
#include "minifloat.hpp"
#include "noise.hpp"

// A group whose largest value is smaller counts as having this one. Its multiplier then stays
// finite, and its scale normal.
DS_XPU_SHARED constexpr float kLeastReach = 0x1p-90f;

DS_XPU_SHARED struct Arguments {
  Groups groups;
  Address input;
  Address rows;
  uint64_t seed;
  uint32_t stochastic;
  uint32_t exponent_bits;
  float largest_in_units;
  float over_largest;  // 1 / the format's largest value
};

// A GPU's division may be a step off, which decides ties, and gives zero for divisors past 2^126.
DS_XPU_INLINE float quotient(float dividend, float divisor) {
  dividend /= 8, divisor /= 8;
  const float reciprocal = 1 / divisor, estimate = dividend * reciprocal;
  return sycl::fma(sycl::fma(-estimate, divisor, dividend), reciprocal, estimate);
}

// Writes the row's scale, then calls write(a function from a pack and its position to its codes).
template <int kBits, class Write>
DS_XPU_INLINE void encode_row(const Arguments& a, const Share& share, Pair range, uint8_t* scale_at,
                              Write write) {
  if (share.spare) return;
  const float largest = sycl::fmax(-range.first, range.second);
  const float reach = sycl::fmax(largest, kLeastReach);
  // No code is NaN or infinite, so an infinite scale says it for the whole group.
  if (share.lane == 0) write_scale(scale_at, largest == 0 ? 0 : reach * a.over_largest);

  const float multiplier = quotient(a.largest_in_units, reach);
  // One branch around all packs would have them widened ahead of it, past Arc's registers.
  [[clang::always_inline]] write([&](Values x, int64_t at) {
    Bits<kCodes> carry(kSignBit >> kBits);
    if (a.stochastic) {
      const Noise<kCodes> noise(noise_key(a.seed, share.group, at), at);
      // The middle of one of 4,096 slots. That keeps the multiplier's own error from moving a
      // value that has a code, or from carrying the largest into the sign.
      carry = (noise.first() & 0xfff0u | 8u) << uint32_t(16 - kBits);
    }
    return BitStream<kBits>::of(to_minifloats<kBits>(x, multiplier, a.exponent_bits, carry));
  });
}

template <class T, int kBits>
DS_XPU_INLINE void streamed(const Arguments& a) {
  const int64_t size = a.groups.size, bytes = code_bytes<kBits>(size);
  const bool aligned = size % kCodes == 0 && starts_pack<T, kCodes>(a.input) && a.rows % 4 == 0;
  for_each_share(a.groups, [&](const Share& share) {
    const T* input = global<T>(a.input) + share.group * size;
    uint8_t* row = global<uint8_t>(a.rows) + share.group * (bytes + 4);
    Range<T> range;
    for_each_pack(share, size, aligned,
                  [&](auto access, int64_t at) { range.include(access.read(input + at)); });
    encode_row<kBits>(a, share, range.over_team(share.team_size), row + bytes, [&](auto code) {
      for_each_pack(share, size, aligned, [&](auto access, int64_t at) {
        code(widen(access.read(input + at)), at).write(access, row + code_bytes<kBits>(at));
      });
    });
  });
}

#ifndef DS_XPU_CPU_LAYOUT
// The whole work-group copies `count` words, in packs where the target allows.
DS_XPU_INLINE void copy_words(const uint32_t* from, uint64_t target, uint32_t count) {
  uint32_t* to = global<uint32_t>(target);
  const uint32_t packed = starts_pack<uint32_t, 4>(target) ? count & ~3u : 0;
#pragma nounroll
  for (uint32_t at = 4 * item_index(); at < packed; at += 4 * item_count())
    Whole<4>{}.write(to + at, Whole<4>{}.read(from + at));
#pragma nounroll
  for (uint32_t at = packed + item_index(); at < count; at += item_count()) to[at] = from[at];
}

// Rows must be whole words here. Each scale shifts the next row off its boundary, so that items
// could write only parts of cache lines. They build the rows in local memory instead.
template <class T, int kBits>
DS_XPU_INLINE void held(const Arguments& a) {
  constexpr int kMostBytes = kMaxItems * (kHeldPacks * BitStream<kBits>::kBytes + 4);
  static syclx::work_group_static<Bits<4>[kMostBytes / 16]> storage;
  const uint32_t size = a.groups.size, bytes = code_bytes<kBits>(size), row_bytes = bytes + 4;
  const uint32_t first = work_group_index() * a.groups.per_work_group;

  for_each_share(a.groups, [&](const Share& share) {
    const T* input = global<T>(a.input) + uint64_t(share.group) * size;
    const auto at = [&](int pack) -> uint32_t {
      return (pack * share.team_size + share.lane) * kCodes;
    };
    sycl::vec<T, kCodes> values[kHeldPacks];
    // A pack past the end repeats the last, so that all load at once, with no branch.
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack)
      values[pack] = Whole<kCodes>{}.read(input + std::min<uint32_t>(at(pack), size - kCodes));

    uint8_t* row = (uint8_t*)&storage[0] + (share.group - first) * row_bytes;
    encode_row<kBits>(a, share, held_range(share, values), row + bytes, [&](auto code) {
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack)
        if (at(pack) < size)
          code(widen(values[pack]), at(pack)).write(Whole<kCodes>{}, row + at(pack) / 8 * kBits);
    });
  });

  sycl::group_barrier(this_item().get_group());
  const uint32_t rows = sycl::min<uint32_t>(a.groups.per_work_group, a.groups.number - first);
  copy_words((uint32_t*)&storage[0], a.rows + uint64_t(first) * row_bytes, rows * row_bytes / 4);
}
#endif

#define FOR_EACH_WIDTH(dtype, T, strategy)                            \
  DS_XPU_KERNEL(fp_quantize_##dtype##_fp4_##strategy, strategy<T, 4>) \
  DS_XPU_KERNEL(fp_quantize_##dtype##_fp6_##strategy, strategy<T, 6>) \
  DS_XPU_KERNEL(fp_quantize_##dtype##_fp8_##strategy, strategy<T, 8>) \
  DS_XPU_KERNEL(fp_quantize_##dtype##_fp12_##strategy, strategy<T, 12>)

FOR_EACH_WIDTH(fp32, float, streamed)
FOR_EACH_WIDTH(fp16, Fp16, streamed)
FOR_EACH_WIDTH(bf16, Bf16, streamed)
#ifndef DS_XPU_CPU_LAYOUT
FOR_EACH_WIDTH(fp16, Fp16, held)
FOR_EACH_WIDTH(bf16, Bf16, held)
#endif
