// Integer codes in memory. Of two 4-bit codes in a byte, the first is the high nibble.
#pragma once

#include "pack.hpp"

constexpr int kCodes = kSolo ? 16 : 8;  // elements in a pack
using Values = Floats<kCodes>;

// Adding this to a float of size below 2^22 rounds it to an integer, ties to even, and leaves that
// integer in the low bits. It costs less than a conversion on every device.
constexpr float kIntegerCarrier = 0x1.8p23f;

template <int kBits>
DS_XPU_INLINE bool starts_code_pack(uint64_t address) {
  return starts_pack<uint8_t, kCodes * kBits / 8>(address);
}

// Rounds `values`, which must be in range, and writes them as the codes of elements `at` onwards.
template <int kBits, class Access, class Index>
DS_XPU_INLINE void write_codes(Access access, uint8_t* codes, Index at, Values values) {
  const auto bytes = sycl::bit_cast<Bits<kCodes>>(values + kIntegerCarrier).convert<uint8_t>();
  if constexpr (kBits == 8) {
    access.write(codes + at, bytes);
  } else {
    using Pairs = sycl::vec<uint16_t, kCodes / 2>;
    const auto pairs = sycl::bit_cast<Pairs>(bytes) & Pairs(0x0f0f);
    const Pairs packed = (pairs << Pairs(4)) | (pairs >> Pairs(8));
    access.halved().write(codes + (at >> 1), packed.convert<uint8_t>());
  }
}

template <int kBits, bool kSigned, class Access, class Index>
DS_XPU_INLINE Values read_codes(Access access, const uint8_t* codes, Index at) {
  sycl::vec<uint8_t, kCodes> bytes;
  if constexpr (kBits == 8) {
    bytes = access.read(codes + at);
  } else {
    using Pairs = sycl::vec<uint16_t, kCodes / 2>;
    const Pairs packed = access.halved().read(codes + (at >> 1)).template convert<uint16_t>();
    bytes = sycl::bit_cast<decltype(bytes)>(((packed >> Pairs(4)) | (packed << Pairs(8))) &
                                            Pairs(0x0f0f));
  }
  // Flipping the sign bit makes a code unsigned, with a bias that the subtraction takes off.
  constexpr uint32_t kBias = kSigned ? 1 << (kBits - 1) : 0;
  constexpr uint32_t kPattern = sycl::bit_cast<uint32_t>(kIntegerCarrier) | kBias;
  return sycl::bit_cast<Values>(bytes.template convert<uint32_t>() ^ kPattern) -
         (kIntegerCarrier + kBias);
}
