// Rows of small floats back to values: all of them, or the slices that a list of indexes names.
#include "fp_dequantize.declared.hpp"
#include "groups.hpp"
#include "minifloat.hpp"

DS_XPU_INLINE uint32_t source_row(const Arguments& a, uint32_t group) {
  if (!a.indexes) return group;
  const uint32_t slice = group / a.rows_per_slice;
  return group + (global<uint32_t>(a.indexes)[slice] - slice) * a.rows_per_slice;
}

template <class T, int kBits>
DS_XPU_INLINE void dequantize(const Arguments& a) {
  using Stream = BitStream<kBits>;
  const int64_t size = a.groups.size, bytes = code_bytes<kBits>(size);
  const bool aligned = size % kCodes == 0 && starts_pack<T, kCodes>(a.output) && a.rows % 4 == 0;
  for_each_share(a.groups, [&](const Share& share) {
    if (share.spare) return;
    const uint8_t* row = global<uint8_t>(a.rows) + source_row(a, share.group) * (bytes + 4);
    T* output = global<T>(a.output) + share.group * size;
    const float scale = read_scale<kBits>(row + bytes, aligned);
    const auto values = [&](Stream stream) {
      return narrow<T>(from_minifloats<kBits>(stream.codes(), scale * a.unit, a.exponent_bits));
    };

    const uint32_t round = share.team_size * kPacksAtOnce * kCodes;
    int64_t left = size;
    for (; !kCpuLayout && aligned && left >= round; left -= round) {
      const auto at = [&](int pack) -> uint32_t { return pack * share.team_size + share.lane; };
      Stream streams[kPacksAtOnce];
#pragma unroll
      for (int pack = 0; pack < kPacksAtOnce; ++pack)
        streams[pack] = Stream::read(Whole<kCodes>{}, row + at(pack) * Stream::kBytes);
#pragma unroll
      for (int pack = 0; pack < kPacksAtOnce; ++pack)
        Whole<kCodes>{}.write(output + at(pack) * kCodes, values(streams[pack]));
      row += round / 8 * kBits, output += round;
    }
    for_each_pack(share, left, aligned, [&](auto access, int64_t at) {
      access.write(output + at, values(Stream::read(access, row + code_bytes<kBits>(at))));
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
