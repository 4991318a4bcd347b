// What lies around a ZeRO partition's flat state: a gradient in many pieces, and a copy of the
// weights in the model's type. Neither need be aligned as the state is.
#pragma once

#include "table.hpp"

// The type of the model's own copy of the weights.
DS_XPU_SHARED constexpr int32_t kFp32Copy = 0;
DS_XPU_SHARED constexpr int32_t kFp16Copy = 1;
DS_XPU_SHARED constexpr int32_t kBf16Copy = 2;

DS_XPU_SHARED struct Flat {
  int64_t size;
  // Where each piece of the gradient starts, then where the last ends, then each one's address.
  // Address 0 stands for zeros. The last piece is zeros that never end.
  Address pieces;
  Address copy;
  int64_t copy_size;
  int32_t copy_type;
  int32_t piece_count;
  int32_t chunk_size;
  float grad_scale;
};

DS_XPU_INLINE Chunk this_chunk(const Flat& flat) {
  return Chunk(work_group_index(), flat.chunk_size, flat.size);
}

// Reads a partition's gradient and writes its weights, as TensorIo does for one tensor.
// An item must ask for its positions in rising order.
template <class Grad>
class PartitionIo {
 public:
  DS_XPU_INLINE PartitionIo(const Flat& flat, Chunk chunk) : flat_(flat), start_(chunk.start) {
    piece_ = last_start_up_to(global<int64_t>(flat.pieces), flat.piece_count, start_);
    copy_end_ = in_chunk(flat.copy_size);
    enter_piece();
  }

  // Each read checks its own alignment, so the gradient never stops the state from moving in packs.
  DS_XPU_INLINE const Grad* aligned_with_state() const { return nullptr; }

  template <class Access, int N = Access::kSize>
  DS_XPU_INLINE Floats<N> gradient(Access, int at) {
    seek(at);
    sycl::vec<Grad, N> values(0);
    if (at + N > piece_end_) {
      values = read_across_pieces<N>(at);
    } else if (origin_) {
      const Grad* from = global<Grad>(origin_) + at;
      values = starts_pack<N>(from) ? Whole<N>{}.read(from) : Partial<N>{N}.read(from);
    }
    return widen(values) * flat_.grad_scale;
  }

  template <class T, int N>
  DS_XPU_INLINE void publish(int at, sycl::vec<T, N> weights) const {
    if (at >= copy_end_) return;
    if constexpr (std::is_same_v<T, Bf16>)  // a bf16 master has bf16 weights
      write_copy(at, weights);
    else if (flat_.copy_type == kBf16Copy)
      write_copy(at, narrow<Bf16>(weights));
    else if (flat_.copy_type == kFp16Copy)
      write_copy(at, narrow<Fp16>(weights));
    else
      write_copy(at, weights);
  }

 private:
  // An element's position from the chunk's start, for one that may lie far beyond it.
  DS_XPU_INLINE int in_chunk(int64_t element) const {
    return std::clamp<int64_t>(element - start_, 0, 2 * flat_.chunk_size);
  }

  DS_XPU_INLINE void enter_piece() {
    const int64_t* starts = global<int64_t>(flat_.pieces);
    const uint64_t address = starts[flat_.piece_count + 1 + piece_];
    origin_ = address ? address + (start_ - starts[piece_]) * sizeof(Grad) : 0;
    piece_end_ = in_chunk(starts[piece_ + 1]);
  }

  DS_XPU_INLINE void seek(int at) {
#pragma unroll 1
    while (at >= piece_end_) ++piece_, enter_piece();
  }

  template <int N>
  DS_XPU_INLINE sycl::vec<Grad, N> read_across_pieces(int at) {
    sycl::vec<Grad, N> values(0);
#pragma unroll 1
    for (int element = at; element < at + N; ++element) {
      seek(element);
      shift_in<Grad>(values, origin_ ? global<Grad>(origin_)[element] : Grad(0));
    }
    return values;
  }

  template <class Copy, int N>
  DS_XPU_INLINE void write_copy(int at, sycl::vec<Copy, N> values) const {
    Copy* to = global<Copy>(flat_.copy) + start_ + at;
    if (at + N <= copy_end_ && starts_pack<N>(to)) return Whole<N>{}.write(to, values);
    // Unrolled, this would hold more addresses than Arc has registers for.
#pragma unroll 1
    for (int i = 0; i < sycl::min(N, copy_end_ - at); ++i) {
      to[i] = values[0];
      shift_in<Copy>(values, 0);
    }
  }

  const Flat flat_;
  const int64_t start_;
  int piece_, piece_end_, copy_end_;
  uint64_t origin_;  // where the chunk would start if the piece reached back to it; 0 for zeros
};
