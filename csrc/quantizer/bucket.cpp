// A bucket's codes on the wire. It has a row for each rank: the codes, then each group's scale.
#include "divisor.hpp"
#include "groups.hpp"
#include "partition.hpp"
#include "team.hpp"

// Short groups keep an outlier from drowning many neighbours, for a quarter of a bit each.
DS_XPU_SHARED constexpr int32_t kBucketGroup = 128;
// Work-groups take this many packs for each item, so that several loads are in flight.
DS_XPU_SHARED constexpr int32_t kBucketPacks = 4;

DS_XPU_SHARED struct Rows {
  Address start;
  int64_t pitch;  // bytes from one row to the next
  int64_t width;  // codes in a row: a whole number of groups
  Divisor chunks_in_a_row;
  int32_t chunk_size;
};

constexpr int kTeam = kCpuLayout ? 1 : kBucketGroup / kCodes;

struct Place {
  int64_t row;
  Chunk chunk;
};

DS_XPU_INLINE Place this_place(const Rows& rows) {
  const uint32_t row = divide(uint32_t(work_group_index()), rows.chunks_in_a_row);
  const uint32_t index = work_group_index() - row * rows.chunks_in_a_row.value;
  return {row, Chunk(index, rows.chunk_size, rows.width)};
}

template <int kBits>
struct Row {
  uint8_t* codes;
  float* scales;

  DS_XPU_INLINE Row(const Rows& rows, int64_t row, int64_t start) {
    const uint64_t address = rows.start + row * rows.pitch;
    codes = global<uint8_t>(address) + start * kBits / 8;
    scales = global<float>(address + rows.width * kBits / 8) + uint64_t(start) / kBucketGroup;
  }

  DS_XPU_INLINE void advance(int64_t bytes) { codes += bytes, scales += bytes / sizeof(float); }
};

// As an integer, whose maximum keeps the NaN that a comparison of floats would drop.
DS_XPU_INLINE uint32_t largest_magnitude(Values values) {
  const auto magnitudes = sycl::bit_cast<Bits<kCodes>>(values) & 0x7fffffffu;
  uint32_t most = 0;
#pragma unroll
  for (int i = 0; i < kCodes; ++i) most = sycl::max(most, magnitudes[i]);
  return most;
}

// read(position in the chunk) gives a pack. A group that is not finite gets a scale that is not.
template <int kBits, int kPacks = kBucketPacks, class Read>
DS_XPU_INLINE void encode_chunk(const Rows& rows, const Place& place, Read read) {
  // A GPU's item takes one pack of each of several groups, and a CPU's takes all of one group.
  constexpr int kHeld = kCpuLayout ? kBucketGroup / kCodes : kPacks;
  const Row<kBits> row(rows, place.row, place.chunk.start);
  const int stride = item_count() * kCodes, size = place.chunk.size;
#pragma unroll 1
  for (int first = 0; first < size; first += kHeld * stride) {
    const int own = first + item_index() * kCodes;
    Values packs[kHeld];
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      packs[i] = own + i * stride < size ? read(own + i * stride) : Values(0);
      if (kCpuLayout) most = sycl::max(most, largest_magnitude(packs[i]));
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if constexpr (!kCpuLayout)
        most = reduce_over_lanes(largest_magnitude(packs[i]), kTeam,
                                 [](uint32_t a, uint32_t b) { return sycl::max(a, b); });
      const float step = sycl::bit_cast<float>(most) * (1.0f / ((1 << (kBits - 1)) - 1));
      const float scale = step < kSmallestScale ? kSmallestScale : step;
      const int at = own + i * stride;
      if (at >= size) continue;
      write_codes<kBits>(Whole<kCodes>{}, row.codes, at,
                         to_codes<kBits, false>(packs[i] * (1.0f / scale)));
      if (at % kBucketGroup == 0) row.scales[unsigned(at) / kBucketGroup] = scale;
    }
  }
}

// Encodes tensors where they lie, which is the copy that fills a bucket anyway.
DS_XPU_SHARED struct Arguments {
  Rows rows;
  Flat flat;
};

template <class T>
DS_XPU_INLINE void encode(const Arguments& a) {
  const Place place = this_place(a.rows);
  Chunk in_pieces = place.chunk;
  in_pieces.start += place.row * a.rows.width;
  PartitionIo<T> pieces(a.flat, in_pieces);
  // With as many packs of fp32 as of a 16-bit type, Arc A-series would run out of registers.
  constexpr int kPacks = kBucketPacks * 2 / sizeof(T);
  encode_chunk<8, kPacks>(a.rows, place,
                          [&](int at) { return pieces.gradient(Whole<kCodes>{}, at); });
}

// `count` elements are left, and the rest of the pack is zeros.
template <class T>
DS_XPU_INLINE Values read_up_to(const T* from, int64_t count) {
  if (count >= kCodes && starts_pack<kCodes>(from)) return widen(Whole<kCodes>{}.read(from));
  sycl::vec<T, kCodes> values(0);
#pragma unroll 1
  for (int i = 0; i < kCodes; ++i) shift_in<T>(values, i < count ? from[i] : T(0));
  return widen(values);
}

template <class T>
DS_XPU_INLINE void write_up_to(T* to, int64_t count, Values wide) {
  auto values = narrow<T>(wide);
  if (count >= kCodes && starts_pack<kCodes>(to)) return Whole<kCodes>{}.write(to, values);
#pragma unroll 1
  for (int i = 0; i < std::min<int64_t>(count, kCodes); ++i) {
    to[i] = values[0];
    shift_in<T>(values, 0);
  }
}

DS_XPU_SHARED struct DifferenceArguments {
  Rows rows;
  Address wanted;
  Address current;
  int64_t size;
};

template <class Wanted, class Current>
DS_XPU_INLINE void difference(const DifferenceArguments& a) {
  const Place place = this_place(a.rows);
  const Wanted* wanted = place.chunk.in<Wanted>(a.wanted);
  const Current* current = place.chunk.in<Current>(a.current);
  const int64_t left = a.size - place.chunk.start;
  encode_chunk<4>(a.rows, place, [&](int at) {
    return read_up_to(wanted + at, left - at) - read_up_to(current + at, left - at);
  });
}

// Each row of the output is `factor` times the sum of `terms` rows of codes.
DS_XPU_SHARED struct DecodeArguments {
  Rows rows;
  Address output;
  int64_t output_pitch;  // in elements
  int64_t size;
  int32_t terms;
  float factor;
};

// Decodes `kPacks` packs of one item at a time. `read` and `write` take a position in the chunk.
template <int kBits, int kPacks, class Read, class Write>
DS_XPU_INLINE void decode_chunk(const DecodeArguments& a, const Place& place, Read read,
                                Write write) {
  const int stride = item_count() * kCodes;
#pragma unroll 1
  for (int own = item_index() * kCodes; own < place.chunk.size; own += kPacks * stride) {
    Values sums[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i)  // 4-bit codes are differences
      sums[i] = kBits == 4 ? read(own + i * stride) : Values(0);
    Row<kBits> row(a.rows, place.row, place.chunk.start);
#pragma unroll 1
    for (int term = 0; term < (kBits == 4 ? 1 : a.terms); ++term, row.advance(a.rows.pitch)) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const unsigned at = own + i * stride;
        const Values scale(row.scales[at / kBucketGroup] * a.factor);
        const Values codes = read_codes<kBits, true>(Whole<kCodes>{}, row.codes, at);
        sums[i] = sycl::fma(codes, scale, sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) write(own + i * stride, sums[i]);
  }
}

template <int kBits, class T>
DS_XPU_INLINE void decode(const DecodeArguments& a) {
  const Place place = this_place(a.rows);
  T* output = place.chunk.in<T>(a.output) + place.row * a.output_pitch;
  const int64_t left = a.size - place.chunk.start;
  // A whole, aligned chunk has no branch between its loads, so they are all in flight at once.
  if (left >= a.rows.chunk_size && starts_pack<kCodes>(output))
    return decode_chunk<kBits, kBucketPacks>(
        a, place, [&](int at) { return widen(Whole<kCodes>{}.read(output + at)); },
        [&](int at, Values values) { Whole<kCodes>{}.write(output + at, narrow<T>(values)); });
  decode_chunk<kBits, 1>(
      a, place, [&](int at) { return read_up_to(output + at, left - at); },
      [&](int at, Values values) { write_up_to(output + at, left - at, values); });
}

DS_XPU_KERNEL(bucket_encode_fp32, encode<float>)
DS_XPU_KERNEL(bucket_encode_fp16, encode<Fp16>)
DS_XPU_KERNEL(bucket_encode_bf16, encode<Bf16>)
DS_XPU_KERNEL_TAKING(DifferenceArguments, bucket_difference_fp32_fp32, difference<float, float>)
DS_XPU_KERNEL_TAKING(DifferenceArguments, bucket_difference_fp32_fp16, difference<float, Fp16>)
DS_XPU_KERNEL_TAKING(DifferenceArguments, bucket_difference_fp32_bf16, difference<float, Bf16>)
DS_XPU_KERNEL_TAKING(DifferenceArguments, bucket_difference_bf16_bf16, difference<Bf16, Bf16>)
DS_XPU_KERNEL_TAKING(DecodeArguments, bucket_decode8_fp32, decode<8, float>)
DS_XPU_KERNEL_TAKING(DecodeArguments, bucket_decode8_fp16, decode<8, Fp16>)
DS_XPU_KERNEL_TAKING(DecodeArguments, bucket_decode8_bf16, decode<8, Bf16>)
DS_XPU_KERNEL_TAKING(DecodeArguments, bucket_decode4_fp32, decode<4, float>)
DS_XPU_KERNEL_TAKING(DecodeArguments, bucket_decode4_fp16, decode<4, Fp16>)
DS_XPU_KERNEL_TAKING(DecodeArguments, bucket_decode4_bf16, decode<4, Bf16>)
