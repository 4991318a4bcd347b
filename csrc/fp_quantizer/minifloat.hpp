// Floats of 4 to 12 bits, with subnormals but no infinity or NaN, and their rows in memory.
//
// A row is a group's codes as a little-endian bit stream, then its scale in fp32.
//
// Values are counted in units that make the smallest normal 2. Then z = max(2 y, y + 2) is an fp32
// whose lowest exponent bits and highest mantissa bits are the code of y, subnormal or not. No
// fp32 denormal arises, which a device might flush or be slow on.
#pragma once

#include "codes.hpp"

constexpr uint32_t kSignBit = 0x80000000u, kTwoBits = sycl::bit_cast<uint32_t>(2.0f);

// A pack's codes, each in the highest bits of its word. The bits below are of no account.
using HighCodes = Bits<kCodes>;

// Only 8 bits come in two formats. For the others a constant saves an instruction for each code.
template <int kBits>
DS_XPU_INLINE uint32_t unused_exponent_bits(uint32_t exponent_bits) {
  return 8 - (kBits == 8 ? exponent_bits : std::min(kBits / 2, 4));
}

// `multiplier` gives units, and `carry` is added below the code before the rest is dropped.
template <int kBits>
DS_XPU_INLINE HighCodes to_minifloats(Values x, float multiplier, uint32_t exponent_bits,
                                      Bits<kCodes> carry) {
  const Values magnitudes = sycl::fabs(x);
  const Values z = sycl::fmax(magnitudes * (2 * multiplier),
                              sycl::fma(magnitudes, Values(multiplier), Values(2.0f)));
  const uint32_t shift = unused_exponent_bits<kBits>(exponent_bits);
  const auto unsigned_codes = (sycl::bit_cast<Bits<kCodes>>(z) << shift) + carry;
  return unsigned_codes | (sycl::bit_cast<Bits<kCodes>>(x) & kSignBit);
}

// `unit` is what a unit is worth. If it is not finite, no value is.
template <int kBits>
DS_XPU_INLINE Values from_minifloats(HighCodes codes, float unit, uint32_t exponent_bits) {
  const uint32_t shift = unused_exponent_bits<kBits>(exponent_bits);
  const uint32_t fields = (kSignBit - (1u << (32 - kBits))) >> shift;
  const auto z = sycl::bit_cast<Values>(((codes >> shift) & fields) | kTwoBits);
  const auto normal = sycl::bit_cast<Bits<kCodes>>(z * (unit / 2));
  const auto subnormal =
      sycl::bit_cast<Bits<kCodes>>(sycl::fma(z, Values(unit), Values(-2 * unit)));
  // Compared as integers, which keeps a NaN. The bound spares `narrow` its own care for one.
  const auto magnitude = sycl::min(sycl::min(normal, subnormal), Bits<kCodes>(0x7fc00000u));
  return sycl::bit_cast<Values>(magnitude | (codes & kSignBit));
}

// A pack's codes as they lie in a row. Eight codes fill whole bytes, so every pack starts on one.
template <int kBits>
struct BitStream {
  static constexpr int kBytes = kCodes * kBits / 8, kWords = (kBytes + 3) / 4;
  // The widest access that every pack of a row is aligned for.
  using Piece = std::conditional_t<kBytes % 4 == 0, uint32_t, uint16_t>;
  static constexpr int kPieces = kBytes / sizeof(Piece), kPiecesPerWord = 4 / sizeof(Piece);

  uint32_t words[kWords] = {};

  DS_XPU_INLINE static BitStream of(HighCodes codes) {
    BitStream stream;
    if constexpr (kCpuLayout) {
      // Neighbours join twice in SIMD registers, which leaves a quarter of the scalar work.
      const auto fours =
          joined<2 * kBits>(joined<kBits>(codes >> (32u - kBits)).template convert<uint32_t>());
#pragma unroll
      for (int bit = 0; bit < kCodes * kBits; bit += 4 * kBits) {
        const uint64_t four = fours[bit / (4 * kBits)];
        stream.words[bit / 32] |= four << bit % 32;
        if (bit % 32 + 4 * kBits > 32) stream.words[bit / 32 + 1] |= four >> (32 - bit % 32);
      }
    } else {
      // Last code first, so that one funnel shift takes in each.
#pragma unroll
      for (int i = kCodes - 1; i >= 0; --i) {
        const int word = i * kBits / 32, over = std::max(i * kBits % 32 + kBits - 32, 0);
        if (over) stream.take(word + 1, codes[i], over);
        stream.take(word, codes[i] << over, kBits - over);
      }
    }
    return stream;
  }

  DS_XPU_INLINE HighCodes codes() const {
    // Each code's last bit lies in `high`. What does not fit there ends the word before.
    Bits<kCodes> high, low, shifts;
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      const int last = (i + 1) * kBits - 1;
      high[i] = words[last / 32];
      low[i] = last % 32 + 1 < kBits ? words[std::max(last / 32 - 1, 0)] : 0;
      shifts[i] = 31 - last % 32;
    }
    return high << shifts | (low >> 1u) >> (31u - shifts);
  }

  DS_XPU_INLINE static BitStream read(Whole<kCodes>, const uint8_t* from) {
    BitStream stream;
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      stream.words[i / kPiecesPerWord] |= uint32_t(piece(from, i)) << i % kPiecesPerWord * 16;
    return stream;
  }
  DS_XPU_INLINE void write(Whole<kCodes>, uint8_t* to) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      piece(to, i) = words[i / kPiecesPerWord] >> i % kPiecesPerWord * 16;
  }

  DS_XPU_INLINE static BitStream read(Partial<kCodes> access, const uint8_t* from) {
    BitStream stream;
    const int last = (access.count * kBits - 1) / 8;
#pragma unroll
    for (int i = 0; i < kBytes; ++i)
      stream.words[i / 4] |= uint32_t(from[sycl::min(i, last)]) << i % 4 * 8;
    return stream;
  }
  // The bits that fill up the last byte are zeros.
  DS_XPU_INLINE void write(Partial<kCodes> access, uint8_t* to) const {
#pragma unroll
    for (int i = 0; i < kBytes; ++i)
      if (const int left = access.count * kBits - 8 * i; left > 0)
        to[i] = words[i / 4] >> i % 4 * 8 & ((1u << sycl::min(left, 8)) - 1);
  }

 private:
  typedef Piece Stored[[ gnu::aligned(kCpuLayout ? 1 : sizeof(Piece)), gnu::may_alias ]];
  DS_XPU_INLINE static Stored& piece(const uint8_t* pack, int i) { return ((Stored*)pack)[i]; }

  DS_XPU_INLINE void take(int word, uint32_t from, int bits) {
    words[word] = words[word] << bits | from >> (32 - bits);
  }

  template <int kWidth, int N>
  DS_XPU_INLINE static sycl::vec<uint64_t, N / 2> joined(Bits<N> fields) {
    using Pairs = sycl::vec<uint64_t, N / 2>;
    const auto pairs = sycl::bit_cast<Pairs>(fields);
    return (pairs & Pairs(0xffffffff)) | (pairs >> Pairs(32)) << Pairs(kWidth);
  }
};

template <int kBits, class Size>
DS_XPU_INLINE Size code_bytes(Size codes) {
  return (codes * kBits + 7) >> 3;
}

template <int kBits>
DS_XPU_INLINE float read_scale(const uint8_t* from, bool aligned) {
  using Piece = typename BitStream<kBits>::Piece;
  constexpr int kPieces = 4 / sizeof(Piece);
  if (aligned) return sycl::bit_cast<float>(Partial<kPieces>{kPieces}.read((const Piece*)from));
  return sycl::bit_cast<float>(Partial<4>{4}.read(from));
}

DS_XPU_INLINE void write_scale(uint8_t* to, float scale) {
  // Changes no scale, but makes it an integer: NVIDIA's assembler would convert a float's value to
  // a byte, where it should take its lowest bits.
  const uint32_t bits = sycl::min(sycl::bit_cast<uint32_t>(scale), kSignBit);
  Partial<4>{4}.write(to, sycl::bit_cast<sycl::vec<uint8_t, 4>>(bits));
}
