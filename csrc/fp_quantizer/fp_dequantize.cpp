// Rows of small floats back to values: all of them, or the slices that a list of indexes names.
#include "groups.hpp"
#include "minifloat.hpp"

DS_XPU_SHARED constexpr int32_t kPacksAtOnce = 2;

DS_XPU_SHARED struct Arguments {
  Groups groups;  // of the output
  Address rows;
  Address output;
  Address indexes;  // int32, or none to take every row
  uint32_t rows_per_slice;
  uint32_t packs;  // in the whole output, if items are to share them out; with 0, teams take rows
  uint32_t row_multiplier;  // with the shift, divides by the packs in a row
  uint32_t row_shift;
  uint32_t exponent_bits;
  float unit;
};

DS_XPU_INLINE uint32_t source_row(const Arguments& a, uint32_t group) {
  if (!a.indexes) return group;
  const uint32_t slice = group / a.rows_per_slice;
  return group + (global<uint32_t>(a.indexes)[slice] - slice) * a.rows_per_slice;
}

template <class T, int kBits>
DS_XPU_INLINE sycl::vec<T, kCodes> decode(const Arguments& a, BitStream<kBits> stream,
                                          float scale) {
  return narrow<T>(from_minifloats<kBits>(stream.codes(), scale * a.unit, a.exponent_bits));
}

// Neighbouring items take neighbouring packs, whichever row they are in, so that their writes
// join into whole lines at any group size.
template <class T, int kBits>
DS_XPU_INLINE void by_packs(const Arguments& a) {
  using Stream = BitStream<kBits>;
  const uint32_t packs_per_row = a.groups.size / kCodes, bytes = packs_per_row * Stream::kBytes;
  const uint32_t first = work_group_index() * item_count() * kPacksAtOnce + item_index();
  Stream streams[kPacksAtOnce];
  float scales[kPacksAtOnce];
#pragma unroll
  for (int i = 0; i < kPacksAtOnce; ++i) {
    // A pack past the end repeats the last, so that all load at once, with no branch.
    const uint32_t pack = sycl::min(first + i * item_count(), a.packs - 1);
    const uint32_t group = uint64_t(pack) * a.row_multiplier >> a.row_shift;
    const uint8_t* row = global<uint8_t>(a.rows) + uint64_t(source_row(a, group)) * (bytes + 4);
    streams[i] =
        Stream::read(Whole<kCodes>{}, row + (pack - group * packs_per_row) * Stream::kBytes);
    scales[i] = read_scale<kBits>(row + bytes, true);
  }
#pragma unroll
  for (int i = 0; i < kPacksAtOnce; ++i)
    if (const uint32_t pack = first + i * item_count(); pack < a.packs)
      Whole<kCodes>{}.write(global<T>(a.output) + uint64_t(pack) * kCodes,
                            decode<T>(a, streams[i], scales[i]));
}

template <class T, int kBits>
DS_XPU_INLINE void dequantize(const Arguments& a) {
  if (!kCpuLayout && a.packs) return by_packs<T, kBits>(a);
  const int64_t size = a.groups.size, bytes = code_bytes<kBits>(size);
  for_each_share(a.groups, [&](const Share& share) {
    if (share.spare) return;
    const uint8_t* row = global<uint8_t>(a.rows) + source_row(a, share.group) * (bytes + 4);
    T* output = global<T>(a.output) + share.group * size;
    const float scale = read_scale<kBits>(row + bytes, false);
    for_each_pack(share, size, false, [&](auto access, int64_t at) {
      const auto stream = BitStream<kBits>::read(access, row + code_bytes<kBits>(at));
      access.write(output + at, decode<T>(a, stream, scale));
    });
  });
}

#define FOR_EACH_WIDTH(dtype, T)                             \
  DS_XPU_KERNEL(fp_dequantize_fp4_##dtype, dequantize<T, 4>) \
  DS_XPU_KERNEL(fp_dequantize_fp6_##dtype, dequantize<T, 6>) \
  DS_XPU_KERNEL(fp_dequantize_fp8_##dtype, dequantize<T, 8>) \
  DS_XPU_KERNEL(fp_dequantize_fp12_##dtype, dequantize<T, 12>)

FOR_EACH_WIDTH(fp32, float)
FOR_EACH_WIDTH(fp16, Fp16)
FOR_EACH_WIDTH(bf16, Bf16)
