// A list of tensors is cut into chunks of equal length, one for each work-group.
#pragma once

#include "pack.hpp"

// Each kernel declares its own `Row`, of 64-bit fields: the table's columns.
//
// A lone row travels in the argument. Several lie in device memory, because an argument that is
// indexed at run time is copied to scratch memory on Xe.
DS_XPU_SHARED struct Table {
  Address cells;  // each row's first chunk, then each row's size, then the rows
  int64_t lone_size;
  int32_t rows;
  int32_t chunk_size;
};

template <class T>
constexpr int kPack = kCpuLayout ? 16 : kPackBytes / sizeof(T);

// A work-group's run of elements.
struct Chunk {
  int64_t start;
  int size;

  DS_XPU_INLINE Chunk(int64_t index, int chunk_size, int64_t tensor_size)
      : start(index * chunk_size), size(std::min<int64_t>(tensor_size - start, chunk_size)) {}

  template <class T>
  DS_XPU_INLINE T* in(uint64_t tensor) const {
    return global<T>(tensor) + start;
  }

  // Calls visit(access, position in the chunk) on this item's packs, then on its loose elements.
  // Packs are used if each of `columns` is aligned for its own type: a view may start anywhere.
  template <int N, class Visit, class... T>
  DS_XPU_INLINE void for_each(Visit visit, const T*... columns) const {
    const int packed = (starts_pack<N>(columns) & ...) ? size & -N : 0;
#pragma unroll 1
    for (int at = item_index() * N; at < packed; at += item_count() * N) [[clang::always_inline]]
      visit(Whole<N>{}, at);
#pragma unroll 1
    for (int at = packed + item_index(); at < size; at += item_count()) [[clang::always_inline]]
      visit(Whole<1>{}, at);
  }
};

// The index of the last of the ascending `starts` that is not past `position`.
DS_XPU_INLINE int last_start_up_to(const int64_t* starts, int count, int64_t position) {
  int found = 0;
  while (count > 1) {
    const int half = count / 2;
    if (starts[found + half] <= position) found += half;
    count -= half;
  }
  return found;
}

template <class Row>
struct RowChunk {
  Row row;
  Chunk chunk;
};

template <class Row>
DS_XPU_INLINE RowChunk<Row> this_chunk(const Table& table, const Row& lone) {
  if (table.rows == 1) return {lone, Chunk(work_group_index(), table.chunk_size, table.lone_size)};
  const int64_t* first_chunks = global<int64_t>(table.cells);
  const int64_t* sizes = first_chunks + table.rows;
  const Row* rows = reinterpret_cast<const Row*>(sizes + table.rows);
  const int row = last_start_up_to(first_chunks, table.rows, work_group_index());
  return {rows[row], Chunk(work_group_index() - first_chunks[row], table.chunk_size, sizes[row])};
}
