// Integer codes in memory. Of two 4-bit codes in a byte, the first is the high nibble.
#pragma once

#include "pack.hpp"

DS_XPU_SHARED constexpr int32_t kGpuCodesPerPack = 8;
// A "held" kernel keeps a group in its team's registers, this many packs in each item. It serves
// groups that are aligned, whole packs, and small enough. "Streamed" kernels serve any.
DS_XPU_SHARED constexpr int32_t kHeldPacks = 4;
// Keeps a scale's reciprocal finite.
DS_XPU_SHARED constexpr float kSmallestScale = 0x1p-126f;
// From here up, twice a value would overflow.
DS_XPU_SHARED constexpr float kTooLargeToDouble = 0x1p127f;

DS_XPU_SHARED struct Groups {
  int64_t size;
  uint32_t number;
  int32_t team_shift;      // a team has 2^team_shift items
  int32_t per_work_group;  // on a GPU, one for each team
  int32_t symmetric;
};

// Where encoded groups go.
DS_XPU_SHARED struct Encoded {
  Groups groups;
  Address codes;
  Address params;
};

constexpr int kCodes = kCpuLayout ? 16 : kGpuCodesPerPack;  // elements in a pack
using Values = Floats<kCodes>;

// Adding this to a float of size below 2^22 rounds it to an integer, ties to even, and leaves that
// integer in the low bits. It costs less than a conversion on every device.
constexpr float kIntegerCarrier = 0x1.8p23f;
constexpr uint32_t kCarrierBits = sycl::bit_cast<uint32_t>(kIntegerCarrier);

template <int kBits>
DS_XPU_INLINE bool starts_code_pack(uint64_t address) {
  return starts_pack<uint8_t, kCodes * kBits / 8>(address);
}

template <int kBits>
using CodeBytes = sycl::vec<uint8_t, kCodes * kBits / 8>;
template <int kBits>
using CodeWords = Bits<kCodes * kBits / 32>;

// A GPU's items are scalar, so they work on a pack's codes as 32-bit words.
template <int kBits>
struct WordCodec {
  static constexpr int kPerWord = 32 / kBits;
  static constexpr uint32_t kSignBits = kBits == 8 ? 0x80808080 : 0x88888888;

  static constexpr int shift_of(int code) { return (code % kPerWord ^ (kBits == 4)) * kBits; }

  // One multiply-add for each code: the terms with kCarrierBits fold into one constant. Starting
  // from kSignBits lifts every code above zero, so that none borrows from its neighbour.
  DS_XPU_INLINE static CodeWords<kBits> pack(Bits<kCodes> carried) {
    CodeWords<kBits> words(kSignBits);
#pragma unroll
    for (int i = 0; i < kCodes; ++i)
      words[i / kPerWord] += (carried[i] - kCarrierBits) << shift_of(i);
    return words ^ kSignBits;
  }

  // Converts with no conversion instruction. Bits in the mantissa of 2^23 count as a whole number,
  // so a code masked out there reads as 2^23 + (code << shift), which one exact multiply-add
  // turns into the code. A signed code has its sign bit flipped first, and that bias taken off.
  template <bool kSigned>
  DS_XPU_INLINE static Values unpack(CodeWords<kBits> words) {
    constexpr uint32_t kTwoToThe23 = sycl::bit_cast<uint32_t>(0x1p23f);
    if (kSigned) words ^= kSignBits;
    Values values;
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      const int shift = shift_of(i) % 16;
      const uint32_t half_word = words[i / kPerWord] >> (shift_of(i) - shift) & 0xffff;
      const uint32_t code = (half_word + kTwoToThe23) & (((1u << kBits) - 1) << shift | 0xffff0000);
      const float zero = (1 << (23 - shift)) + (kSigned << (kBits - 1));
      values[i] = sycl::fma(sycl::bit_cast<float>(code), 1.0f / (1 << shift), -zero);
    }
    return values;
  }
};

// A CPU works on all of a pack's codes in one SIMD register.
template <int kBits>
struct LaneCodec {
  using Pairs = sycl::vec<uint64_t, kCodes / 2>;

  DS_XPU_INLINE static CodeWords<kBits> pack(Bits<kCodes> carried) {
    if constexpr (kBits == 8) {
      return sycl::bit_cast<CodeWords<8>>(carried.convert<uint8_t>());
    } else {
      const auto pairs = sycl::bit_cast<Pairs>(carried);
      const Pairs bytes = (pairs << Pairs(4)) | ((pairs >> Pairs(32)) & Pairs(0xf));
      return sycl::bit_cast<CodeWords<4>>(bytes.convert<uint8_t>());
    }
  }

  template <bool kSigned>
  DS_XPU_INLINE static Values unpack(CodeWords<kBits> words) {
    const auto bytes = sycl::bit_cast<CodeBytes<kBits>>(words);
    Bits<kCodes> codes;
    if constexpr (kBits == 8) {
      codes = bytes.template convert<uint32_t>();
    } else {
      const Pairs wide = bytes.template convert<uint64_t>();
      codes = sycl::bit_cast<Bits<kCodes>>((wide >> Pairs(4)) | (wide << Pairs(32))) & 0xfu;
    }
    // Flipping the sign bit makes a code unsigned, with a bias that the subtraction takes off.
    constexpr uint32_t kZero = kCarrierBits | (kSigned << (kBits - 1));
    return sycl::bit_cast<Values>(codes ^ kZero) - sycl::bit_cast<float>(kZero);
  }
};

template <int kBits>
using Codec = std::conditional_t<kCpuLayout, LaneCodec<kBits>, WordCodec<kBits>>;

// Rounds and clamps. Symmetric values never fall below the lowest code.
template <int kBits, bool kClampBelow>
DS_XPU_INLINE CodeWords<kBits> to_codes(Values values) {
  using Integers = sycl::vec<int32_t, kCodes>;
  constexpr int32_t kLowest = kCarrierBits - (1 << (kBits - 1)),
                    kHighest = kLowest + (1 << kBits) - 1;
  auto carried = sycl::min(sycl::bit_cast<Integers>(values + kIntegerCarrier), Integers(kHighest));
  if (kClampBelow) carried = sycl::max(carried, Integers(kLowest));
  return Codec<kBits>::pack(sycl::bit_cast<Bits<kCodes>>(carried));
}

// Here and below, `at` counts codes, not bytes.
template <int kBits, class Access, class Index>
DS_XPU_INLINE void write_codes(Access access, uint8_t* codes, Index at, CodeWords<kBits> words) {
  const auto bytes = sycl::bit_cast<CodeBytes<kBits>>(words);
  if constexpr (kBits == 8)
    access.write(codes + at, bytes);
  else
    access.halved().write(codes + (at >> 1), bytes);
}

template <int kBits, bool kSigned, class Access, class Index>
DS_XPU_INLINE Values read_codes(Access access, const uint8_t* codes, Index at) {
  if constexpr (kBits == 8)
    return Codec<8>::unpack<kSigned>(sycl::bit_cast<CodeWords<8>>(access.read(codes + at)));
  else
    return Codec<4>::unpack<kSigned>(
        sycl::bit_cast<CodeWords<4>>(access.halved().read(codes + (at >> 1))));
}
