// Codes back to values.
#include "groups.hpp"

DS_XPU_SHARED struct Arguments {
  Groups groups;
  Address codes;
  Address output;
  Address params;
  Address minimums;  // of the unsigned format alone
};

// ZeRO++'s format: signed codes and fp32 Params.
struct Signed {
  static constexpr bool kSigned = true;
  DS_XPU_INLINE static Params params(const Arguments& a, int64_t group) {
    return read_params(a.groups, a.params, group);
  }
};

// Inference's format: unsigned codes, and in fp16 the minimum and what to divide the codes by.
struct Unsigned {
  static constexpr bool kSigned = false;
  DS_XPU_INLINE static Params params(const Arguments& a, int64_t group) {
    return {1.0f / float(global<Fp16>(a.params)[group]), global<Fp16>(a.minimums)[group]};
  }
};

constexpr int kPacksAtOnce = 2;
// An output this long would have left a CPU's caches before its reader starts.
constexpr int64_t kUncachedElements = 1 << 23;

template <class Format, class T, int kBits>
DS_XPU_INLINE void dequantize(const Arguments& a) {
  for_each_share(a.groups, [&](const Share& share) {
    if (share.spare) return;
    const int64_t size = a.groups.size, start = share.group * size;
    const uint8_t* codes = global<uint8_t>(a.codes) + (start >> (kBits == 4));
    T* output = global<T>(a.output) + start;
    const Params params = Format::params(a, share.group);
    const auto read = [&](auto access, auto at) {
      return read_codes<kBits, Format::kSigned>(access, codes, at);
    };
    const auto write = [&](auto access, auto at, Values values) {
      access.write(output + at, narrow<T>(params.decode(values)));
    };

    const bool aligned = size % kCodes == 0 && starts_code_pack<kBits>(a.codes);
    const int64_t round = share.team_size * kPacksAtOnce * kCodes;
    int64_t done = 0;
    for (; !kCpuLayout && aligned && done + round <= size; done += round) {
      const auto at = [&](int pack) {
        return done + (pack * share.team_size + share.lane) * kCodes;
      };
      Values values[kPacksAtOnce];
#pragma unroll
      for (int pack = 0; pack < kPacksAtOnce; ++pack)
        values[pack] = read(Whole<kCodes>{}, at(pack));
#pragma unroll
      for (int pack = 0; pack < kPacksAtOnce; ++pack)
        write(Whole<kCodes>{}, at(pack), values[pack]);
    }
    if constexpr (kCpuLayout)
      if (aligned && size * a.groups.number >= kUncachedElements &&
          a.output % Uncached<kCodes>::kLineBytes == 0)
        for (; done < size; done += kCodes)
          write(Uncached<kCodes>{}, done, read(Whole<kCodes>{}, done));
    for_each_pack(share, size - done, aligned, [&](auto access, int64_t at) {
      write(access, done + at, read(access, done + at));
    });
  });
}

DS_XPU_KERNEL(dequantize_int8_fp32, dequantize<Signed, float, 8>)
DS_XPU_KERNEL(dequantize_int4_fp32, dequantize<Signed, float, 4>)
DS_XPU_KERNEL(dequantize_int8_fp16, dequantize<Signed, Fp16, 8>)
DS_XPU_KERNEL(dequantize_int4_fp16, dequantize<Signed, Fp16, 4>)
DS_XPU_KERNEL(dequantize_int8_bf16, dequantize<Signed, Bf16, 8>)
DS_XPU_KERNEL(dequantize_int4_bf16, dequantize<Signed, Bf16, 4>)
DS_XPU_KERNEL(dequantize_uint8_fp16, dequantize<Unsigned, Fp16, 8>)
DS_XPU_KERNEL(dequantize_uint4_fp16, dequantize<Unsigned, Fp16, 4>)
