// The sum of the squares of a list of tensors, in two stages so that it repeats bit for bit.
#include "table.hpp"
#include "team.hpp"

// Values are summed magnified by this, as they are, and shrunk by it. One of the three sums has
// neither overflowed nor underflowed, whatever the floats, and Arc A-series has no doubles.
DS_XPU_SHARED constexpr float kMagnification = 0x1p86f;

DS_XPU_SHARED struct Row {
  Address values;
};

DS_XPU_SHARED struct Arguments {
  Table table;
  Row lone;
  Address chunk_sums;  // three floats for each chunk
  Address total;
  int32_t chunks;
};

template <class Value>
struct Scaled {
  Value magnified, plain, shrunk;

  DS_XPU_INLINE void add_square(Value x) {
    const Value up = x * kMagnification, down = x * (1 / kMagnification);
    *this = *this + Scaled{up * up, x * x, down * down};
  }
  DS_XPU_INLINE Scaled operator+(const Scaled& other) const {
    return {magnified + other.magnified, plain + other.plain, shrunk + other.shrunk};
  }
};
using Sums = Scaled<float>;

DS_XPU_INLINE void write_work_group_sum(Sums mine, Sums* to) {
  const Sums all = reduce_over_team(mine, item_count(), [](Sums a, Sums b) { return a + b; });
  if (item_index() == 0) *to = all;
}

template <class T>
DS_XPU_INLINE void sum_chunk(const Arguments& a) {
  constexpr int N = kPack<T>;
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  const T* values = chunk.template in<T>(row.values);

  // A slice of a flat buffer starts anywhere, so a few loose elements may come before the packs.
  const int to_boundary = -reinterpret_cast<uint64_t>(values) % kPackAlignment<T, N> / sizeof(T);
  const int head = sycl::min(to_boundary, chunk.size), packed = (chunk.size - head) & -N;

  Sums sums{};
  Scaled<Floats<N>> lanes{Floats<N>(0), Floats<N>(0), Floats<N>(0)};
#pragma unroll 4
  for (int at = item_index() * N; at < packed; at += item_count() * N) {
    const auto pack = widen(Whole<N>{}.read(values + head + at));
    if constexpr (kCpuLayout) {
      lanes.add_square(pack);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) sums.add_square(pack[i]);
    }
  }
  if (kCpuLayout) sums = {sum_of(lanes.magnified), sum_of(lanes.plain), sum_of(lanes.shrunk)};
#pragma unroll 1
  for (int loose = item_index(); loose < chunk.size - packed; loose += item_count())
    sums.add_square(widen(Whole<1>{}.read(values + (loose < head ? loose : loose + packed)))[0]);
  write_work_group_sum(sums, global<Sums>(a.chunk_sums) + work_group_index());
}

// Runs as one work-group. Adding in runs keeps small terms from being lost in a large sum.
DS_XPU_INLINE void sum_total(const Arguments& a) {
  const int run_length = 256 * item_count();
  Sums sums{};
  for (int start = 0; start < a.chunks; start += run_length) {
    const int end = sycl::min(start + run_length, a.chunks);
    Sums run{};
#pragma unroll 4
    for (int chunk = start + item_index(); chunk < end; chunk += item_count())
      run = run + global<Sums>(a.chunk_sums)[chunk];
    sums = sums + run;
  }
  write_work_group_sum(sums, global<Sums>(a.total));
}

DS_XPU_KERNEL(square_sums_fp32, sum_chunk<float>)
DS_XPU_KERNEL(square_sums_fp16, sum_chunk<Fp16>)
DS_XPU_KERNEL(square_sums_bf16, sum_chunk<Bf16>)
DS_XPU_KERNEL(square_sums_total, sum_total)
