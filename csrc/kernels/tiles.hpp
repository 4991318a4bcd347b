// Optimizers cut their tensors into tiles of equal length, one for each work-group.
#pragma once

#include "pack.hpp"

template <class T>
constexpr int kPack = kSolo ? 16 : 16 / sizeof(T);

// One parameter and the tensors that go with it. Mirrored by ds_xpu/ops/tiles.py.
struct Row {
  int64_t first_tile, size;
  uint64_t seed;
  uint64_t param, grad, exp_avg, exp_avg_sq;
};

// A lone parameter travels by value. Several are the columns of a table in device memory: by
// value, a table that is indexed at run time is copied to scratch memory on Xe.
struct Tiles {
  Row lone;
  uint64_t table;
  int32_t rows, tile_size;
};

struct Tile {
  Row row;
  int64_t start;
  int size;

  template <class T>
  DS_XPU_INLINE T* in(uint64_t tensor) const {
    return global<T>(tensor) + start;
  }

  // Calls visit(access, position in the tile) on this item's packs, then on its loose elements.
  template <class T, int N = kPack<T>, class Visit>
  DS_XPU_INLINE void for_each(Visit visit, bool others_aligned = true) const {
    // Decided for each parameter, since a ZeRO partition starts anywhere.
    const bool aligned = starts_pack<T, N>(row.param | row.grad | row.exp_avg | row.exp_avg_sq);
    const int packed = aligned && others_aligned ? size & -N : 0;
#pragma unroll 1
    for (int at = item_index() * N; at < packed; at += item_count() * N) [[clang::always_inline]]
      visit(Whole<N>{}, at);
#pragma unroll 1
    for (int at = packed + item_index(); at < size; at += item_count()) [[clang::always_inline]]
      visit(Whole<1>{}, at);
  }
};

DS_XPU_INLINE Row find_row(const Tiles& tiles, int64_t tile) {
  if (tiles.rows == 1) return tiles.lone;
  const int64_t* table = global<int64_t>(tiles.table);
  // The last row that starts at or before this tile, which skips empty tensors.
  int row = 0;
  for (int candidates = tiles.rows; candidates > 1;) {
    const int half = candidates / 2;
    if (table[row + half] <= tile) row += half;
    candidates -= half;
  }
  const auto cell = [&](int column) -> uint64_t { return table[column * tiles.rows + row]; };
  return {int64_t(cell(0)), int64_t(cell(1)), cell(2), cell(3), cell(4), cell(5), cell(6)};
}

DS_XPU_INLINE Tile this_tile(const Tiles& tiles) {
  const Row row = find_row(tiles, work_group_index());
  const int64_t start = (work_group_index() - row.first_tile) * tiles.tile_size;
  return {row, start, static_cast<int>(std::min<int64_t>(row.size - start, tiles.tile_size))};
}
