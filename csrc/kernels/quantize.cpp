// Group-wise quantization, which can also reorder the groups for ZeRO++'s two all-to-alls.
#include "encode.hpp"

struct Quantize {
  Encoded out;
  uint64_t input;
  uint32_t nodes, devices_per_node, slices, groups_per_slice;
};

// The input runs [node][device][slice][group], and the output [slice][device][node][group].
DS_XPU_INLINE uint32_t source_group(const Quantize& a, uint32_t group) {
  if (a.groups_per_slice == a.out.groups.count) return group;
  const uint32_t part = group / a.groups_per_slice;
  const uint32_t node = part % a.nodes, rest = part / a.nodes;
  const uint32_t device = rest % a.devices_per_node, slice = rest / a.devices_per_node;
  const uint32_t source_part = (node * a.devices_per_node + device) * a.slices + slice;
  return group + (source_part - part) * a.groups_per_slice;
}

template <class T>
DS_XPU_INLINE const T* group_input(const Quantize& a, const Share& share) {
  return global<T>(a.input) + source_group(a, share.group) * a.out.groups.size;
}

template <class T, int kBits>
DS_XPU_INLINE void streamed(const Quantize& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    const T* input = group_input<T>(a, share);
    encode_streamed<kBits>(a.out, share, starts_pack<T, kCodes>(a.input),
                           [&](auto access, int64_t at) { return widen(access.read(input + at)); });
  });
}

template <class T, int kBits>
DS_XPU_INLINE void held(const Quantize& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    const T* input = group_input<T>(a, share);
    const HeldPacks packs(share, a.out.groups.size);
    Values values[kHeldPacks];
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack)
      values[pack] = widen(Whole<kCodes>{}.read(input + packs.at[pack]));
    encode_held<kBits>(a.out, share, packs, values);
  });
}

DS_XPU_KERNEL(quantize_fp32_int8_streamed, Quantize, streamed<float, 8>)
DS_XPU_KERNEL(quantize_fp32_int4_streamed, Quantize, streamed<float, 4>)
DS_XPU_KERNEL(quantize_fp16_int8_streamed, Quantize, streamed<Fp16, 8>)
DS_XPU_KERNEL(quantize_fp16_int4_streamed, Quantize, streamed<Fp16, 4>)
DS_XPU_KERNEL(quantize_bf16_int8_streamed, Quantize, streamed<Bf16, 8>)
DS_XPU_KERNEL(quantize_bf16_int4_streamed, Quantize, streamed<Bf16, 4>)
#ifndef DS_XPU_SOLO
DS_XPU_KERNEL(quantize_fp32_int8_held, Quantize, held<float, 8>)
DS_XPU_KERNEL(quantize_fp32_int4_held, Quantize, held<float, 4>)
DS_XPU_KERNEL(quantize_fp16_int8_held, Quantize, held<Fp16, 8>)
DS_XPU_KERNEL(quantize_fp16_int4_held, Quantize, held<Fp16, 4>)
DS_XPU_KERNEL(quantize_bf16_int8_held, Quantize, held<Bf16, 8>)
DS_XPU_KERNEL(quantize_bf16_int4_held, Quantize, held<Bf16, 4>)
#endif
