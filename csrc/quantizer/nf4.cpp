// NF4 codes back to values. A code picks one of 16 levels, which its block's scale multiplies.
#include "pack.hpp"

DS_XPU_SHARED constexpr int32_t kBlockSize = 64;
DS_XPU_SHARED constexpr int32_t kValuesPerPack = 8;
DS_XPU_SHARED constexpr int32_t kPacksPerGroup = 1024;

DS_XPU_SHARED struct Arguments {
  Address codes;   // two to a byte, the first in its high half
  Address scales;  // in the output's type
  Address levels;  // in memory, since a table indexed at run time would need scratch
  Address output;
  int64_t packs;
};

template <class T>
DS_XPU_INLINE void decode(const Arguments& a) {
  constexpr int N = kValuesPerPack;
  const int64_t first = work_group_index() * kPacksPerGroup;
  const int64_t end = sycl::min(first + kPacksPerGroup, a.packs);
#pragma unroll 1
  for (int64_t pack = first + item_index(); pack < end; pack += item_count()) {
    const uint32_t word = global<uint32_t>(a.codes)[pack];
    const float scale = widen(Whole<1>{}.read(global<T>(a.scales) + pack / (kBlockSize / N)))[0];
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = global<float>(a.levels)[word >> 4 * (i ^ 1) & 15];
    Whole<N>{}.write(global<T>(a.output) + pack * N, narrow<T>(values * scale));
  }
}

DS_XPU_KERNEL(nf4_decode_fp32, decode<float>)
DS_XPU_KERNEL(nf4_decode_fp16, decode<Fp16>)
DS_XPU_KERNEL(nf4_decode_bf16, decode<Bf16>)
