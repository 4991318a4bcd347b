// Group-wise quantization, which can also reorder the groups for ZeRO++'s two all-to-alls.
#include "divisor.hpp"
#include "encode.hpp"

DS_XPU_SHARED struct Arguments {
  Encoded out;
  Address input;
  Divisor groups_per_slice;
  Divisor nodes;
  Divisor devices_per_node;
  uint32_t slices;
};

// The input runs [node][device][slice][group], and the output [slice][device][node][group].
DS_XPU_INLINE uint32_t source_group(const Arguments& a, uint32_t group) {
  if (a.groups_per_slice.value == a.out.groups.number) return group;
  const uint32_t part = divide(group, a.groups_per_slice);
  const uint32_t rest = divide(part, a.nodes), node = part - rest * a.nodes.value;
  const uint32_t slice = divide(rest, a.devices_per_node);
  const uint32_t device = rest - slice * a.devices_per_node.value;
  const uint32_t source_part = (node * a.devices_per_node.value + device) * a.slices + slice;
  return group + (source_part - part) * a.groups_per_slice.value;
}

template <class T>
DS_XPU_INLINE const T* group_input(const Arguments& a, uint32_t group) {
  return global<T>(a.input) + source_group(a, group) * a.out.groups.size;
}

template <class T, int kBits>
DS_XPU_INLINE void streamed(const Arguments& a) {
  encode_streamed<kBits, T>(a.out, starts_pack<T, kCodes>(a.input), [&](uint32_t group) {
    return [input = group_input<T>(a, group)](auto access, int64_t at) {
      return access.read(input + at);
    };
  });
}

template <class T, int kBits>
DS_XPU_INLINE void held(const Arguments& a) {
  for_each_share(a.out.groups, [&](const Share& share) {
    const T* input = group_input<T>(a, share.group);
    const uint32_t size = a.out.groups.size;
    const auto at = [&](int pack) -> uint32_t {
      return (pack * share.team_size + share.lane) * kCodes;
    };

    sycl::vec<T, kCodes> values[kHeldPacks];
    // A pack past the end repeats the last, so that all load at once, with no branch.
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack)
      values[pack] = Whole<kCodes>{}.read(input + std::min<uint32_t>(at(pack), size - kCodes));

    encode<kBits>(a.out, share, held_range(share, values), [&](uint8_t* codes, auto code) {
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack)
        if (at(pack) < size)
          write_codes<kBits>(Whole<kCodes>{}, codes, at(pack), code(widen(values[pack])));
    });
  });
}

DS_XPU_KERNEL(quantize_fp32_int8_streamed, streamed<float, 8>)
DS_XPU_KERNEL(quantize_fp32_int4_streamed, streamed<float, 4>)
DS_XPU_KERNEL(quantize_fp16_int8_streamed, streamed<Fp16, 8>)
DS_XPU_KERNEL(quantize_fp16_int4_streamed, streamed<Fp16, 4>)
DS_XPU_KERNEL(quantize_bf16_int8_streamed, streamed<Bf16, 8>)
DS_XPU_KERNEL(quantize_bf16_int4_streamed, streamed<Bf16, 4>)
#ifndef DS_XPU_CPU_LAYOUT
DS_XPU_KERNEL(quantize_fp32_int8_held, held<float, 8>)
DS_XPU_KERNEL(quantize_fp32_int4_held, held<float, 4>)
DS_XPU_KERNEL(quantize_fp16_int8_held, held<Fp16, 8>)
DS_XPU_KERNEL(quantize_fp16_int4_held, held<Fp16, 4>)
DS_XPU_KERNEL(quantize_bf16_int8_held, held<Bf16, 8>)
DS_XPU_KERNEL(quantize_bf16_int4_held, held<Bf16, 4>)
#endif
