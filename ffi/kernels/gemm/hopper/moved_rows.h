// Where a convolution's rows are not those of its results, a chunk may be no box that TMA could
// move. The lanes then copy it between memory and its slot: 16 bytes each, of several rows at once.

#pragma once

#include "kernels/gemm/hopper/chunk.h"
#include "kernels/gemm/hopper/schedule.h"

namespace ck::hopper {

// The rows of one warp, in a tile of `Slabs`. The whole warp calls each method.
template <int Slabs, int Columns>
class MovedRows {
 public:
  // Each lane finds one row of every two slabs. `tile.row` is the warp's first.
  template <class Epilogue>
  CK_DEVICE void find(const Epilogue& epilogue, const Tile& tile) {
    CK_UNROLL
    for (int i = 0; i < ceil_div(Slabs, 2); ++i) {
      const int slab = 2 * i + lane_index() / chunk_rows;
      const int row = tile.row + slab * wgmma_rows + lane_index() % chunk_rows;
      stored_[i] = row < tile.row_end ? epilogue.stored_row(row) : -1;
    }
  }

  // Gives -1 for a row that is not stored.
  CK_DEVICE int stored_row(int slab, int row) const {
    static_assert(Slabs <= 4);
    return shuffle(slab < 2 ? stored_[0] : stored_[(Slabs - 1) / 2], slab % 2 * chunk_rows + row);
  }

  // Where a slab's rows begin if they are stored as one box, or else -1. This holds only for maps
  // that drop rows and keep the others together.
  CK_DEVICE int box_row(int slab) const {
    const int first = stored_row(slab, 0);
    return stored_row(slab, chunk_rows - 1) == first + chunk_rows - 1 ? first : -1;
  }

  // Starts to copy the chunk at `column` of an aligned matrix that has `width` columns.
  template <class Matrix>
  CK_DEVICE void fetch(u8* slot, const Matrix& matrix, int slab, int column, int width) const {
    for_each_run(matrix, slab, column, width, [&](u32 offset, i64 index, int count) {
      copy_async(slot + offset, matrix.address(index), count > 0);
    });
  }

  template <class Matrix>
  CK_DEVICE void write(const u8* slot, const Matrix& matrix, int slab, int column,
                       int width) const {
    using T = typename Matrix::Element;
    for_each_run(matrix, slab, column, width, [&](u32 offset, i64 index, int count) {
      const auto run = load_vec<16 / sizeof(T)>(reinterpret_cast<const T*>(slot + offset));
      matrix.write(index, run, count);
    });
  }

 private:
  // Calls `body(offset in the slot, index in the matrix, values that exist)` for this lane's runs.
  template <class Matrix, class Body>
  CK_DEVICE void for_each_run(const Matrix& matrix, int slab, int column, int width,
                              const Body& body) const {
    constexpr u32 size = sizeof(typename Matrix::Element), lanes = Columns * size / 16;
    const int byte = lane_index() % lanes * 16;
    column += byte / size;
    CK_UNROLL
    for (int top = 0; top < chunk_rows; top += wave_size / lanes) {
      const int down = top + lane_index() / lanes, row = stored_row(slab, down);
      body(swizzled<Columns * size>(down, byte), matrix.index(row, column),
           row < 0 ? 0 : width - column);
    }
  }

  int stored_[ceil_div(Slabs, 2)];
};

}  // namespace ck::hopper
