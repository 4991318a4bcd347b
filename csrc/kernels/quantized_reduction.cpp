// Sums quantized pieces in fp32 and quantizes the sum.
#include "encode.hpp"

struct Reduction {
  Encoded out;
  uint64_t codes, params;
  int64_t in_group_size;
  int32_t pieces, in_groups_per_piece;

  template <int kBits>
  DS_XPU_INLINE const uint8_t* codes_of(int piece, int64_t out_group) const {
    const int64_t start = (int64_t(piece) * out.groups.count + out_group) * out.groups.size;
    return global<uint8_t>(codes) + (start >> (kBits == 4));
  }
  DS_XPU_INLINE Params params_of(int piece, int64_t in_group) const {
    return read_params(out.groups, params, int64_t(piece) * in_groups_per_piece + in_group);
  }
};

// Serves only input and output groups of one size, which is what ZeRO++ asks for.
template <int kBits>
DS_XPU_INLINE void held(const Reduction& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    const HeldPacks packs(share, a.out.groups.size);
    Values sums[kHeldPacks] = {};
    float offsets = 0;
    for (int piece = 0; piece < a.pieces; ++piece) {
      const uint8_t* codes = a.codes_of<kBits>(piece, share.group);
      const Params params = a.params_of(piece, share.group);
      offsets += params.offset;
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack)
        sums[pack] +=
            read_codes<kBits, true>(Whole<kCodes>{}, codes, packs.at[pack]) * params.scale;
    }
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack) sums[pack] += offsets;
    encode_held<kBits>(a.out, share, packs, sums);
  });
}

// kRegrouped: output groups differ in size from the input's, so a pack may span several of those.
template <int kBits, bool kRegrouped>
DS_XPU_INLINE void streamed(const Reduction& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    const auto read_sum = [&](auto access, int64_t at) {
      Values sum(0.0f);
      for (int piece = 0; piece < a.pieces; ++piece) {
        const Values codes =
            read_codes<kBits, true>(access, a.codes_of<kBits>(piece, share.group), at);
        if constexpr (kRegrouped) {
          const int64_t first = share.group * a.out.groups.size + at;
          int64_t group = first / a.in_group_size, left = (group + 1) * a.in_group_size - first;
#pragma unroll
          for (int i = 0; i < kCodes; ++i, --left) {
            if (left == 0 && at + i < a.out.groups.size) ++group, left = a.in_group_size;
            const Params params = a.params_of(piece, group);
            sum[i] += codes[i] * params.scale + params.offset;
          }
        } else {
          const Params params = a.params_of(piece, share.group);
          sum += codes * params.scale + params.offset;
        }
      }
      return sum;
    };
    encode_streamed<kBits>(a.out, share, starts_code_pack<kBits>(a.codes), read_sum);
  });
}

DS_XPU_KERNEL(quantized_reduction_int8_streamed, Reduction, streamed<8, false>)
DS_XPU_KERNEL(quantized_reduction_int4_streamed, Reduction, streamed<4, false>)
DS_XPU_KERNEL(quantized_reduction_int8_regrouped, Reduction, streamed<8, true>)
DS_XPU_KERNEL(quantized_reduction_int4_regrouped, Reduction, streamed<4, true>)
#ifndef DS_XPU_SOLO
DS_XPU_KERNEL(quantized_reduction_int8_held, Reduction, held<8>)
DS_XPU_KERNEL(quantized_reduction_int4_held, Reduction, held<4>)
#endif
