// A checksum of a list of tensors: each 16-bit word times an odd number that follows its position.
// A change of any one word changes it, and so do words that change places.
#include "table.hpp"
#include "team.hpp"

DS_XPU_SHARED struct Row {
  Address words;
  int64_t first;  // the position of the tensor's first word
};

DS_XPU_SHARED struct Arguments {
  Table table;
  Row lone;
  Address chunk_sums;
};

DS_XPU_INLINE void sum_chunk(const Arguments& a) {
  const auto [row, chunk] = this_chunk(a.table, a.lone);
  const uint16_t* words = chunk.in<uint16_t>(row.words);
  const uint32_t first = row.first + chunk.start;

  uint32_t sum = 0;
  chunk.for_each<kPack<uint16_t>>(
      [&](auto access, int at) {
        const auto pack = access.read(words + at);
#pragma unroll
        for (int i = 0; i < access.kSize; ++i) sum += pack[i] * (2 * (first + at + i) + 1);
      },
      words);
  sum = reduce_over_team(sum, item_count(), [](uint32_t a, uint32_t b) { return a + b; });
  if (item_index() == 0) global<uint32_t>(a.chunk_sums)[work_group_index()] = sum;
}

DS_XPU_KERNEL(checksum_words, sum_chunk)
