// The index maps of a grouped GEMM's factors. `confined` fits each to one tile's group.
// `_plan/gemm/hopper_groups.py` generates the methods of `Problem` that give them.

#pragma once

#include "kernels/gemm/hopper/loader.h"
#include "kernels/gemm/matrix.h"

namespace ck::hopper {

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

// A ragged K's last step ends where its group does. So the first begins this far before the group.
CK_DEVICE int lead_of(const KRange<int>& k) { return k.steps * k.stride - (k.end - k.begin); }

// A factor whose K is ragged. TMA makes zeros only outside its tensor, so this tensor's third axis
// slides its upper edge down by single rows, to where a group begins.
struct SlidingBoxMap {
  static constexpr bool k_major = false;

  const TensorMap& tensor;
  int edge;         // over the matrices of the batch
  int first_k = 0;  // the step's k that lies at the edge

  template <bool multicast>
  CK_DEVICE void copy_box(int line, int k, SharedAddress to, Barrier arrived, u16 ranks) const {
    tma_load<multicast>(to, tensor, {line, k - first_k, edge}, arrived, ranks);
  }
};

CK_DEVICE SlidingBoxMap confined(const SlidingBoxMap& map, const Tile& tile) {
  return {map.tensor, map.edge + tile.k.begin, tile.k.begin + lead_of(tile.k)};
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

  int first_column = 0, lead = 0;
  int begin = 0, end = 0;   // of the group's indices
  u32 picked[passes] = {};  // this thread's rows: along K as indices, and otherwise as offsets

  CK_DEVICE void confine(const Tile& tile) {
    if constexpr (k_major) {
      begin = tile.row;
      end = tile.row_end;
    } else {
      first_column = is_a ? tile.row : tile.column;
      lead = lead_of(tile.k);
      begin = tile.k.begin;
      end = tile.k.end;
    }
    pick(begin - lead);
    CK_UNROLL
    for (int pass = 0; pass < passes && k_major; ++pass) picked[pass] = offset_of(picked[pass]);
  }

  // Starts to copy the step at `k`. Along K it then asks for the next step's indices.
  CK_DEVICE void copy_step(SharedAddress to, int k) {
    const int column = (k_major ? k : first_column) + thread_index() % row_threads * run;
    const int first = k_major ? begin : k - lead;
    to += swizzled<row_bytes>(own_row(), thread_index() % row_threads * 16);
    CK_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const T* from = data + column + u64{k_major ? picked[pass] : offset_of(picked[pass])} * run;
      CK_UNROLL
      for (int box = 0; box < boxes; ++box) {
        const bool exists =
            is_in_group(position(first, pass)) && column + box * box_columns < columns;
        copy_async_to_stage(to + (box * box_rows + pass * pass_rows) * row_bytes,
                            from + box * box_columns, exists);
      }
    }
    if constexpr (!k_major) pick(first + box_rows);
  }

 private:
  static CK_DEVICE int own_row() { return thread_index() / row_threads; }
  static CK_DEVICE int position(int first, int pass) {
    return first + own_row() + pass * pass_rows;
  }
  CK_DEVICE bool is_in_group(int position) const {
    return u32(position - begin) < u32(end - begin);
  }

  CK_DEVICE void pick(int first) {
    CK_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int own = position(first, pass);
      picked[pass] = is_in_group(own) ? load(indices + own) : 0;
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
