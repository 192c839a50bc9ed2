// Hands out the work of a GEMM: which tiles a block computes, over which range of K, and in what
// order. Every GPU kernel of the GEMM describes its grid by a schedule, and asks this scheduler.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/group_table.h"

namespace ck {

// The unit of work, of `count`, for block `own`. Successive blocks go to different chiplets, each
// with its own L2, so each chiplet gets a range of neighbouring units.
template <u32 chiplets>
CK_DEVICE u32 spread_over_chiplets(u32 own, u32 count) {
  const u32 chiplet = own % chiplets;
  return chiplet * (count / chiplets) + min(chiplet, count % chiplets) + own / chiplets;
}

// A tile's part of K: `steps` steps, the first at `begin` and each `stride` after the last. The
// values from `end` on are no part of the sum, so a loader reads them as zeros.
template <class Int>
struct KRange {
  Int begin, end, stride;
  int steps;
};

// One block's share of one product of the batch. Its rows start at `row`; none exists from
// `row_end` on.
template <class Int>
struct WorkTile {
  Int batch, row, row_end, column;
  KRange<Int> k;
  int split;     // numbers the parts of K whose sums are stored apart
  int row_tile;  // numbers the rows of tiles
  int group;     // whose B it multiplies by, if M is ragged
};

enum class TileOrder {
  along_rows,
  down_columns,
  // Down a band of a few rows and then across it, so that the tiles in flight form a square whose
  // operands the L2 holds.
  bands,
  // The same, but every other band runs backwards, to start on columns that are still cached.
  serpentine_bands,
};

// How the splits, and the blocks of a cluster along K, divide the steps of K.
enum class KDivision {
  ranges,        // each takes `part_steps` in a row, or what is left
  equal_ranges,  // each takes `part_steps` in a row, even past the end of K
  interleaved,   // they take turns, and so read neighbouring memory together
};

// What the second axis of the launch counts.
enum class SecondAxis { nothing, splits, splits_and_products };

// The unit of work is a cluster's: adjacent tiles, or else the parts of one tile's K.
template <class Int>
struct WorkGrid {
  u32 rows, columns;  // of units, in one product
  Int m, k = 0;
  u32 splits = 1;
  Int part_steps = 0;
  u32 band_rows = 1;                 // at most `rows`
  u32 units = 0;                     // in the whole launch, if it is persistent
  const i32* group_table = nullptr;  // a scheduler reads it, so it must await the previous kernel
};

// What a schedule has unless it says otherwise. It adds `tile_m`, `tile_n`, `order`, and
// `grid(problem)`, which gives its `WorkGrid`.
struct DefaultSchedule {
  using Int = i64;

  static constexpr int step_depth = 1;  // the values of K in one step of a block
  static constexpr KDivision k_division = KDivision::ranges;
  static constexpr int cluster_m = 1, cluster_n = 1, cluster_k = 1;
  static constexpr int chiplets = 1;
  static constexpr Ragged ragged = Ragged::none;

  // Persistent clusters take units in turn. Others have one each, and start sooner.
  static constexpr bool persistent = false;

  // The launch's first axis counts the units of a product, and then whichever of its splits and the
  // products the second axis does not. Unless it is `batched`, it has only units to count.
  static constexpr SecondAxis second_axis = SecondAxis::nothing;
  static constexpr bool batched = true;

  // The last row of tiles moves up to end with the matrix, and repeats some rows.
  static constexpr bool overlaps_last_rows = false;
};

template <class Schedule>
class TileScheduler {
  using Int = typename Schedule::Int;
  static constexpr u32 cluster_tiles = Schedule::cluster_m * Schedule::cluster_n;
  static constexpr u32 cluster_blocks = cluster_tiles * Schedule::cluster_k;

 public:
  template <class Problem>
  CK_DEVICE explicit TileScheduler(const Problem& problem) : grid_(Schedule::grid(problem)) {}

  // This block's place in its cluster.
  static CK_DEVICE int rank() { return u32(block_index()) % cluster_blocks; }

  // How many tiles this block computes.
  CK_DEVICE int count() const {
    return Schedule::persistent ? ceil_div(grid_.units - first_unit(), clusters()) : 1;
  }

  // This block's tile number `turn`. Ping-pong also asks for the steps of the one after the last.
  CK_DEVICE WorkTile<Int> operator[](int turn) const {
    constexpr bool reads_table = Schedule::ragged != Ragged::none;
    const u32 index = first_unit() + turn * clusters();
    const Unit unit =
        unit_at(reads_table && Schedule::persistent ? min(index, grid_.units - 1) : index);
    const u32 member = rank() % cluster_tiles;
    const u32 down = unit.row * Schedule::cluster_m + member % Schedule::cluster_m;
    const u32 across = unit.column * Schedule::cluster_n + member / Schedule::cluster_m;
    const Int top = Int(down) * Schedule::tile_m;
    const Int row = Schedule::overlaps_last_rows ? min(top, grid_.m - Schedule::tile_m) : top;

    constexpr SecondAxis second = Schedule::second_axis;
    const u32 plane = second == SecondAxis::splits_and_products ? block_index_y() : unit.plane;
    const u32 batch = second == SecondAxis::splits ? plane : plane / grid_.splits;
    const u32 split = second == SecondAxis::splits ? block_index_y() : plane % grid_.splits;
    const u32 part = split * Schedule::cluster_k + rank() / cluster_tiles;
    const KRange<Int> k = part_of_k(part, 0, grid_.k, grid_.part_steps);
    WorkTile<Int> tile{Int(batch), row,        grid_.m,   Int(across) * Schedule::tile_n,
                       k,          int(split), int(down), 0};
    if constexpr (reads_table) confine_to_group(tile, part);
    return tile;
  }

 private:
  struct Unit {
    u32 row, column;
    u32 plane;  // what the first axis counts after the units
  };

  static CK_DEVICE u32 clusters() { return u32(block_count()) / cluster_blocks; }

  static CK_DEVICE u32 first_unit() {
    return spread_over_chiplets<Schedule::chiplets>(u32(block_index()) / cluster_blocks,
                                                    clusters());
  }

  CK_DEVICE Unit unit_at(u32 index) const {
    constexpr bool has_planes =
        Schedule::batched && Schedule::second_axis != SecondAxis::splits_and_products;
    const u32 rows = grid_.rows, columns = grid_.columns;
    if constexpr (Schedule::order == TileOrder::along_rows) {
      const u32 plane = has_planes ? index / columns / rows : 0;
      return {index / columns - plane * rows, index % columns, plane};
    } else if constexpr (Schedule::order == TileOrder::down_columns) {
      const u32 plane = has_planes ? index / rows / columns : 0;
      return {index % rows, index / rows - plane * columns, plane};
    } else {
      const u32 in_plane = index % (rows * columns), band_units = grid_.band_rows * columns;
      const u32 band = in_plane / band_units, in_band = in_plane % band_units;
      const u32 top = band * grid_.band_rows, height = min(grid_.band_rows, rows - top);
      const bool is_reversed = Schedule::order == TileOrder::serpentine_bands && band % 2;
      const u32 column = is_reversed ? columns - 1 - in_band / height : in_band / height;
      return {top + in_band % height, column, index / (rows * columns)};
    }
  }

  CK_DEVICE void confine_to_group(WorkTile<Int>& tile, u32 part) const {
    if constexpr (Schedule::ragged == Ragged::m) {
      const u32 unit = u32(tile.row_tile) / Schedule::cluster_m;
      const GroupSpan span = span_at(grid_.group_table, tile.batch * grid_.rows + unit);
      tile.group = span.group;
      tile.row = span.begin;
      tile.row_end = span.end;
      if constexpr (Schedule::cluster_m > 1) {
        // Half tiles take half the time, so a cluster's blocks share a short span evenly.
        const bool is_short = 2 * (span.end - span.begin) <= Schedule::cluster_m * Schedule::tile_m;
        const int share = Schedule::tile_m / (is_short ? 2 : 1);
        tile.row =
            min(span.begin + int(u32(tile.row_tile) % Schedule::cluster_m) * share, span.end);
        tile.row_end = min(int(tile.row) + share, span.end);
      }
      if (!span.has_product) tile.k.end = tile.k.steps = 0;
    } else {
      const GroupSpan span = span_at(grid_.group_table, tile.batch);
      const Int all_parts = grid_.splits * Schedule::cluster_k * Schedule::step_depth;
      tile.k = part_of_k(part, span.begin, span.end, ceil_div(span.end - span.begin, all_parts));
      tile.k.steps = max(tile.k.steps, 0);
    }
  }

  CK_DEVICE KRange<Int> part_of_k(u32 part, Int first, Int end, Int part_steps) const {
    constexpr Int depth = Schedule::step_depth;
    if constexpr (Schedule::k_division == KDivision::interleaved) {
      const Int begin = first + part * depth, stride = grid_.splits * Schedule::cluster_k * depth;
      return {begin, end, stride, int(ceil_div(end - begin, stride))};
    } else {
      const Int begin = first + part * part_steps * depth;
      const bool is_cut = Schedule::k_division == KDivision::ranges;
      const Int steps = is_cut ? min(ceil_div(end - begin, depth), part_steps) : part_steps;
      return {begin, end, depth, int(steps)};
    }
  }

  const WorkGrid<Int> grid_;
};

}  // namespace ck
