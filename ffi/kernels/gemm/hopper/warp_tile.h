// One warp's part of a tile: the order of its chunks, and where each lies in a matrix.

#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/hopper/chunk.h"
#include "kernels/gemm/hopper/schedule.h"
#include "kernels/gemm/hopper/sums.h"

namespace ck::hopper {

// Its `row` is the warp's first.
template <class Problem>
struct WarpTile : Tile {
  using Layout = TileSums<Problem>;

  static constexpr int columns = Problem::chunk_columns;
  static constexpr int chunks = Problem::tile_n / columns * Layout::slabs;
  // A table that heads share serves this many chunks of a tile, which then follow one another.
  static constexpr int repeats = Problem::table_repeats;

  static constexpr int slab_of(int chunk) { return chunk / repeats % Layout::slabs; }
  static constexpr int column_in_tile(int chunk) {
    return chunk / (repeats * Layout::slabs) * columns +
           chunk % repeats * (Problem::tile_n / repeats);
  }
  CK_DEVICE int first_row(int chunk) const { return row + slab_of(chunk) * wgmma_rows; }
  CK_DEVICE int first_column(int chunk) const { return column + column_in_tile(chunk); }

  template <class Matrix>
  CK_DEVICE bool is_inside(int chunk) const {
    using Maps = MapsOf<Matrix>;
    return Maps::Rows::inside(first_row(chunk)) && Maps::Columns::inside(first_column(chunk));
  }

  // TMA clips a box only at the edges of its tensor, and a group ends anywhere. So where M is
  // ragged, a result's tensor is one chunk high, and its third axis slides its lower edge down by
  // single rows. `matrix` is then the matrix's first row.
  template <class Matrix>
  CK_DEVICE BoxOrigin result_origin(int chunk, int matrix) const {
    const BoxOrigin at = origin<Matrix>(chunk, matrix);
    if constexpr (ragged_axis<Problem> != Ragged::m) return at;
    const int count = max(min(row_end - at.row, chunk_rows), 0);
    return {at.column, chunk_rows - count, matrix + at.row + count};
  }

  template <class Matrix>
  CK_DEVICE BoxOrigin origin(int chunk, int matrix) const {
    using Maps = MapsOf<Matrix>;
    return {int(Maps::Columns::index(first_column(chunk))),
            int(Maps::Rows::index(first_row(chunk))), matrix};
  }
};

}  // namespace ck::hopper
