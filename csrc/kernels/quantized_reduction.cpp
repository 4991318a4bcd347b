// Sums quantized pieces in fp32 and quantizes the sum.
#include "encode.hpp"
#include "quantized_reduction.declared.hpp"

template <int kBits>
DS_XPU_INLINE const uint8_t* codes_of(const Arguments& a, int piece, int64_t out_group) {
  const int64_t start = (int64_t(piece) * a.out.groups.number + out_group) * a.out.groups.size;
  return global<uint8_t>(a.codes) + (start >> (kBits == 4));
}

DS_XPU_INLINE Params params_of(const Arguments& a, int piece, int64_t in_group) {
  return read_params(a.out.groups, a.params, int64_t(piece) * a.in_groups_per_piece + in_group);
}

// An item's codes lie side by side, as single packs of codes are too small to keep memory busy.
template <int kBits>
struct HeldCodes {
  CodeWords<kBits> packs[kHeldPacks];
};

// Serves only input and output groups of one size, which is what ZeRO++ asks for.
template <int kBits>
DS_XPU_INLINE void held(const Arguments& a) {
  using Held = HeldCodes<kBits>;
  using Stored = std::array<Bits<4>, sizeof(Held) / 16>;
  for_each_share(a.out.groups, [&](const Share& share) {
    // An item past the end of the group repeats the last one's work.
    const int lanes = uint32_t(a.out.groups.size) / (kHeldPacks * kCodes);
    const int lane = sycl::min(share.lane, lanes - 1);

    const Stored* codes = global<Stored>(a.codes) + int64_t(share.group) * lanes + lane;
    const int columns = a.out.groups.symmetric ? 1 : 2;
    const float* scale = global<float>(a.params) + int64_t(share.group) * columns;
    const int64_t codes_stride = int64_t(a.out.groups.number) * lanes;
    const int64_t scale_stride = int64_t(a.out.groups.number) * columns;

    Values sums[kHeldPacks] = {};
    Stored next_codes = *codes;
    float next_scale = *scale;
#pragma unroll 1
    for (int left = a.pieces; left > 0; --left) {
      const auto piece = sycl::bit_cast<Held>(next_codes);
      const Values piece_scale(next_scale);
      const auto load_next = [&] {
        if (left == 1) return;
        next_codes = *(codes += codes_stride);
        next_scale = *(scale += scale_stride);
      };
      // Arc's registers have room for two pieces of 4 bits, but only for one of 8.
      if (kBits == 4) load_next();
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack)
        sums[pack] = sycl::fma(Codec<kBits>::template unpack<true>(piece.packs[pack]), piece_scale,
                               sums[pack]);
      if (kBits == 8) load_next();
    }
    if (!a.out.groups.symmetric) {
      float offsets = 0;
#pragma unroll 1
      for (int piece = 0; piece < a.pieces; ++piece)
        offsets += params_of(a, piece, share.group).offset;
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) sums[pack] += offsets;
    }

    encode<kBits>(a.out, share, held_range(share, sums), [&](uint8_t* to, auto code) {
      Held total;
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) total.packs[pack] = code(sums[pack]);
      if (lane == share.lane) reinterpret_cast<Stored*>(to)[lane] = sycl::bit_cast<Stored>(total);
    });
  });
}

// kRegrouped: output groups differ in size from the input's, so a pack may span several of those.
template <int kBits, bool kRegrouped, class Access>
DS_XPU_INLINE Values read_sum(const Arguments& a, uint32_t out_group, Access access, int64_t at) {
  Bits<kCodes> in_groups(out_group);
  if constexpr (kRegrouped) {
    const int64_t first = out_group * a.out.groups.size + at;
    uint32_t group = first / a.in_group_size;
    int64_t left = (group + 1) * a.in_group_size - first;
#pragma unroll
    for (int i = 0; i < kCodes; ++i, --left) {
      if (left == 0 && at + i < a.out.groups.size) ++group, left = a.in_group_size;
      in_groups[i] = group;
    }
  }
  Values sum(0.0f);
  for (int piece = 0; piece < a.pieces; ++piece) {
    const Values codes = read_codes<kBits, true>(access, codes_of<kBits>(a, piece, out_group), at);
    if constexpr (kRegrouped) {
#pragma unroll
      for (int i = 0; i < kCodes; ++i) {
        const Params params = params_of(a, piece, in_groups[i]);
        sum[i] += codes[i] * params.scale + params.offset;
      }
    } else {
      sum += params_of(a, piece, out_group).decode(codes);
    }
  }
  return sum;
}

template <int kBits, bool kRegrouped>
DS_XPU_INLINE void streamed(const Arguments& a) {
  encode_streamed<kBits, float>(a.out, starts_code_pack<kBits>(a.codes), [&](uint32_t group) {
    return [&a, group](auto access, int64_t at) __attribute__((always_inline)) {
      return read_sum<kBits, kRegrouped>(a, group, access, at);
    };
  });
}

DS_XPU_KERNEL(quantized_reduction_int8_streamed, streamed<8, false>)
DS_XPU_KERNEL(quantized_reduction_int4_streamed, streamed<4, false>)
DS_XPU_KERNEL(quantized_reduction_int8_regrouped, streamed<8, true>)
DS_XPU_KERNEL(quantized_reduction_int4_regrouped, streamed<4, true>)
#ifndef DS_XPU_CPU_LAYOUT
DS_XPU_KERNEL(quantized_reduction_int8_held, held<8>)
DS_XPU_KERNEL(quantized_reduction_int4_held, held<4>)
#endif
