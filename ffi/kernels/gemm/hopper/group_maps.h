// The index maps of a grouped GEMM's factors. `confined` fits each to one tile's group.
// `_plan/gemm/hopper_groups.py` generates the methods of `Problem` that give them.

#pragma once

#include "kernels/gemm/hopper/loader.h"
#include "kernels/gemm/matrix.h"

namespace ck::hopper {

// TMA clips a box only at the edges of its tensor, and a group ends anywhere. So a *sliding* tensor
// is one box high, and its third axis moves it down by single rows, from just above the matrix.
// This origin puts its lower edge at `end`. Both rows are counted over the matrices of the batch.
template <int BoxRows>
CK_DEVICE BoxOrigin sliding_origin(int column, int row, int end) {
  const int count = max(min(end - row, BoxRows), 0);
  return {column, BoxRows - count, row + count};
}

template <class Map>
CK_DEVICE Map confined(const Map& dense, const Tile&) {
  return dense;
}

// B, where M is ragged: the groups' matrices follow one another from `matrix` on.
template <bool k_major>
struct GroupedBoxMap : BoxMap<k_major> {};

template <bool k_major>
CK_DEVICE auto confined(const GroupedBoxMap<k_major>& map, const Tile& tile) {
  return GroupedBoxMap<k_major>{map.tensor, map.matrix + tile.group};
}

// A factor whose K is ragged, and runs down the rows of a sliding tensor from `first_row` on.
template <int BoxRows>
struct SlidingBoxMap {
  static constexpr bool k_major = false;

  const TensorMap& tensor;
  int first_row, end = 0;

  template <bool multicast>
  CK_DEVICE void copy_box(int line, int k, SharedAddress to, Barrier arrived, u16 ranks) const {
    const BoxOrigin at = sliding_origin<BoxRows>(line, first_row + k, first_row + end);
    load_box<multicast>(to, tensor, at, arrived, ranks);
  }
};

template <int BoxRows>
CK_DEVICE SlidingBoxMap<BoxRows> confined(const SlidingBoxMap<BoxRows>& map, const Tile& tile) {
  return {map.tensor, map.first_row, tile.k.end};
}

// A factor whose stored rows are picked by `indices`, which TMA cannot do. The whole producer
// warpgroup copies them, eight threads to each 128 bytes, into the layout that TMA would make.
template <class T, bool is_k_major, int Lines, bool is_a>
struct GatherMap {
  static constexpr bool k_major = is_k_major;
  static constexpr int row_bytes = 128, row_threads = row_bytes / 16;
  static constexpr int run = 16 / sizeof(T), box_columns = row_bytes / sizeof(T);
  static constexpr int box_rows = k_major ? Lines : box_columns;
  static constexpr int boxes = k_major ? 1 : Lines / box_columns;
  static constexpr int pass_rows = warpgroup_threads / row_threads, passes = box_rows / pass_rows;

  const T* data;
  const i32* indices;
  u32 row_runs;  // the stride of a row
  int rows, columns;

  int first_line = 0, end = 0;  // that of the indices
  u32 picked[passes] = {};      // this thread's rows: along K as indices, and otherwise as offsets

  CK_DEVICE void confine(const Tile& tile) {
    first_line = is_a ? tile.row : tile.column;
    end = k_major ? tile.row_end : tile.k.end;
    pick(k_major ? first_line : tile.k.begin);
    CK_UNROLL
    for (int pass = 0; pass < passes && k_major; ++pass) picked[pass] = offset_of(picked[pass]);
  }

  // Starts to copy the step at `k`. Along K it then asks for the next step's indices.
  CK_DEVICE void copy_step(SharedAddress to, int k) {
    const int column = (k_major ? k : first_line) + thread_index() % row_threads * run;
    const int rows_left = end - (k_major ? first_line : k) - own_row();
    to += swizzled<row_bytes>(own_row(), thread_index() % row_threads * 16);
    CK_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const T* from = data + column + u64{k_major ? picked[pass] : offset_of(picked[pass])} * run;
      CK_UNROLL
      for (int box = 0; box < boxes; ++box) {
        const bool exists = pass * pass_rows < rows_left && column + box * box_columns < columns;
        copy_to_stage(to + (box * box_rows + pass * pass_rows) * row_bytes,
                      from + box * box_columns, exists);
      }
    }
    if constexpr (!k_major) pick(k + box_rows);
  }

 private:
  static CK_DEVICE int own_row() { return thread_index() / row_threads; }

  CK_DEVICE void pick(int first) {
    CK_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int position = first + own_row() + pass * pass_rows;
      picked[pass] = position < end ? load(indices + position) : 0;
    }
  }

  CK_DEVICE u32 offset_of(i32 index) const { return max(min(index, rows - 1), 0) * row_runs; }
};

template <class T, bool k_major, int Lines, bool is_a>
CK_DEVICE auto confined(GatherMap<T, k_major, Lines, is_a> map, const Tile& tile) {
  map.confine(tile);
  return map;
}

template <class Map>
constexpr bool is_gathered = false;
template <class T, bool k_major, int Lines, bool is_a>
constexpr bool is_gathered<GatherMap<T, k_major, Lines, is_a>> = true;

}  // namespace ck::hopper
