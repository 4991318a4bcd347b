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

// An item's codes lie side by side, as single packs of codes are too small to keep memory busy.
template <int kBits>
struct HeldCodes {
  CodeBytes<kBits> packs[kHeldPacks];
};

// Serves only input and output groups of one size, which is what ZeRO++ asks for.
template <int kBits>
DS_XPU_INLINE void held(const Reduction& a) {
  using Held = HeldCodes<kBits>;
  using Stored = std::array<Bits<4>, sizeof(Held) / 16>;
  for_each_share(a.out.groups, [&](const Share& share) {
    // An item past the end of the group repeats the last one's work.
    const int lanes = uint32_t(a.out.groups.size) / (kHeldPacks * kCodes);
    const int lane = sycl::min(share.lane, lanes - 1);

    Values sums[kHeldPacks] = {};
    float offsets = 0;
#pragma unroll 16 / kBits
    for (int piece = 0; piece < a.pieces; ++piece) {
      const auto* from = reinterpret_cast<const Stored*>(a.codes_of<kBits>(piece, share.group));
      const auto codes = sycl::bit_cast<Held>(from[lane]);
      const Params params = a.params_of(piece, share.group);
      offsets += params.offset;
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack)
        sums[pack] = sycl::fma(Codes<kBits>::template unpack<true>(codes.packs[pack]),
                               Values(params.scale), sums[pack]);
    }
    if (!a.out.groups.symmetric)
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) sums[pack] += offsets;

    encode<kBits>(a.out, share, held_range(share, sums), [&](uint8_t* to, auto code) {
      Held codes;
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) codes.packs[pack] = code(sums[pack]);
      if (lane == share.lane) reinterpret_cast<Stored*>(to)[lane] = sycl::bit_cast<Stored>(codes);
    });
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
          sum += params.decode(codes);
        }
      }
      return sum;
    };
    encode_streamed<kBits, float>(a.out, share, starts_code_pack<kBits>(a.codes), read_sum);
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
