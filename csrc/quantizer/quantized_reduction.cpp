// Sums quantized pieces in fp32 and quantizes the sum.
#include "divisor.hpp"
#include "encode.hpp"

DS_XPU_SHARED struct Arguments {
  Encoded out;
  Address codes;
  Address params;
  LongDivisor in_group_size;
  Divisor strips_per_in_group;  // for the striped kernels alone
  int32_t pieces;
  int32_t in_groups_per_piece;
};

template <int kBits>
DS_XPU_INLINE const uint8_t* codes_of(const Arguments& a, int piece, int64_t out_group) {
  const int64_t start = (int64_t(piece) * a.out.groups.number + out_group) * a.out.groups.size;
  return global<uint8_t>(a.codes) + (start >> (kBits == 4));
}

DS_XPU_INLINE Params params_of(const Arguments& a, int piece, int64_t in_group) {
  return read_params(a.out.groups, a.params, int64_t(piece) * a.in_groups_per_piece + in_group);
}

#ifndef DS_XPU_CPU_LAYOUT
// A strip is the packs that one item sums at a time. They lie side by side, as single packs of
// codes are too small to keep memory busy.
constexpr int kStrip = kHeldPacks * kCodes;
using Sums = Values[kHeldPacks];

template <int kBits>
struct Strip {
  static constexpr int kWords = kStrip * kBits / 32;
  CodeWords<kBits> packs[kHeldPacks];

  DS_XPU_INLINE static Strip read(const uint8_t* codes) {
    return sycl::bit_cast<Strip>(Whole<kWords>{}.read(reinterpret_cast<const uint32_t*>(codes)));
  }
  DS_XPU_INLINE Values values(int pack) const {
    return Codec<kBits>::template unpack<true>(packs[pack]);
  }
};

template <int kBits, class Code>
DS_XPU_INLINE void write_strip(uint8_t* codes, uint32_t index, const Sums& sums, Code code) {
  constexpr int kWords = Strip<kBits>::kWords;
  Strip<kBits> strip;
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack) strip.packs[pack] = code(sums[pack]);
  Whole<kWords>{}.write(reinterpret_cast<uint32_t*>(codes) + uint64_t(index) * kWords,
                        sycl::bit_cast<Bits<kWords>>(strip));
}

// Cheaper than a Range, but blind to a NaN among numbers.
DS_XPU_INLINE Pair widened(Pair range, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    const float sum = sums[i / kCodes][i % kCodes];
    range = {sycl::fmin(range.first, sum), sycl::fmax(range.second, sum)};
  }
  return range;
}

// One strip for each item, and input and output groups of one size: what ZeRO++ mostly asks for.
template <int kBits>
DS_XPU_INLINE void held(const Arguments& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    // An item past the end of the group repeats the last one's work.
    const uint32_t strips = uint32_t(a.out.groups.size) / kStrip;
    const uint32_t strip = sycl::min<uint32_t>(share.lane, strips - 1);

    constexpr int kBytes = sizeof(Strip<kBits>);
    const uint8_t* codes =
        global<uint8_t>(a.codes) + (uint64_t(share.group) * strips + strip) * kBytes;
    const int columns = a.out.groups.symmetric ? 1 : 2;
    const float* scale = global<float>(a.params) + int64_t(share.group) * columns;
    const int64_t codes_stride = uint64_t(a.out.groups.number) * strips * kBytes;
    const int64_t scale_stride = int64_t(a.out.groups.number) * columns;

    Sums sums = {};
    // One piece at a time: with two, Arc runs out of registers.
#pragma unroll 1
    for (int left = a.pieces; left > 0; --left, codes += codes_stride, scale += scale_stride) {
      const auto piece = Strip<kBits>::read(codes);
      const Values piece_scale(*scale);
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack)
        sums[pack] = sycl::fma(piece.values(pack), piece_scale, sums[pack]);
    }
    if (!a.out.groups.symmetric) {
      float offsets = 0;
#pragma unroll 1
      for (int piece = 0; piece < a.pieces; ++piece)
        offsets += params_of(a, piece, share.group).offset;
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) sums[pack] += offsets;
    }

    // Only a scale or an offset can make a NaN here, and then no sum is finite.
    const Pair own = widened({sums[0][0], sums[0][0]}, sums);
    encode<kBits>(a.out, share, team_range(own, share.team_size), [&](uint8_t* to, auto code) {
      if (strip == share.lane) write_strip<kBits>(to, strip, sums, code);
    });
  });
}

// Any number of strips for each item. It still has its last one when the range is known, and sums
// the others again.
template <int kBits>
DS_XPU_INLINE void striped(const Arguments& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    const uint32_t strips = uint64_t(a.out.groups.size) / kStrip, team_size = share.team_size;
    constexpr int kBytes = sizeof(Strip<kBits>);
    const uint64_t codes_stride = uint64_t(a.out.groups.number * strips) * kBytes;
    Sums sums;
    const auto sum_strip = [&](uint32_t strip) __attribute__((always_inline)) {
      const uint32_t at = share.group * strips + strip;
      const uint8_t* codes = global<uint8_t>(a.codes) + uint64_t(at) * kBytes;
      uint32_t in_group = divide(at, a.strips_per_in_group);
#pragma unroll
      for (Values& sum : sums) sum = 0.0f;
#pragma unroll 1
      for (int left = a.pieces; left > 0; --left) {
        const auto piece = Strip<kBits>::read(codes);
        const Params params = read_params(a.out.groups, a.params, in_group);
#pragma unroll
        for (int pack = 0; pack < kHeldPacks; ++pack)
          sums[pack] += params.decode(piece.values(pack));
        codes += codes_stride, in_group += a.in_groups_per_piece;
      }
    };

    Pair own{kInfinity, -kInfinity};
    uint32_t strip = sycl::min<uint32_t>(share.lane, strips - 1);
    for (;; strip += team_size) {
      sum_strip(strip);
      own = widened(own, sums);
      // Two pieces that overflow in opposite directions leave a lone NaN.
      float probe = 0;
#pragma unroll
      for (int i = 0; i < kStrip; ++i) probe = sycl::fma(sums[i / kCodes][i % kCodes], 0.0f, probe);
      if (probe != 0) own.second = kInfinity;
      if (strip + team_size >= strips) break;
    }
    encode<kBits>(a.out, share, team_range(own, team_size), [&](uint8_t* to, auto code) {
      if (share.lane >= strips) return;
      for (;; sum_strip(strip -= team_size)) {
        write_strip<kBits>(to, strip, sums, code);
        if (strip < team_size) break;
      }
    });
  });
}
#endif

// kRegrouped: output groups differ in size from the input's, so a pack may span several of those.
template <int kBits, bool kRegrouped, class Access>
DS_XPU_INLINE Values read_sum(const Arguments& a, uint32_t out_group, Access access, int64_t at) {
  Bits<kCodes> in_groups(out_group);
  if constexpr (kRegrouped) {
    const int64_t first = out_group * a.out.groups.size + at;
    uint32_t group = divide(uint64_t(first), a.in_group_size);
    int64_t left = (group + 1) * a.in_group_size.value - first;
#pragma unroll
    for (int i = 0; i < kCodes; ++i, --left) {
      if (left == 0 && at + i < a.out.groups.size) ++group, left = a.in_group_size.value;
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
DS_XPU_KERNEL(quantized_reduction_int8_striped, striped<8>)
DS_XPU_KERNEL(quantized_reduction_int4_striped, striped<4>)
#endif
