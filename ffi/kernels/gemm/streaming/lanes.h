// Which values of the two matrices a lane of the streaming GEMM handles.
//
// The matrix unit multiplies the transposes: its rows are columns of `b`, and its columns are rows
// of `a`, which pads a few rows least. A unit does not care which column or which k sits where, so
// each lane takes those that lie together in memory, and no value changes lanes.

#pragma once

#include "arch/matrix_unit.h"
#include "kernels/gemm/matrix.h"

namespace ck::streaming {

template <class Problem>
struct Lanes {
  using Unit = typename Problem::Unit;

  // A wave covers a strip of `b`, in which each of `slots` groups of lanes has `columns` in a row.
  static constexpr int slots = Unit::rows / Unit::a_lines;
  static constexpr int columns = Problem::lane_columns;
  static constexpr int strip_columns = slots * columns;

  // Products of the unit that cover the strip, and the rows of `a`.
  static constexpr int column_tiles = columns / Unit::a_lines;
  static constexpr int row_tiles = Problem::tile_m / Unit::columns;

  // Of each step along K, a lane has `runs` runs of `run` values. The unit's groups take turns.
  static constexpr int depth = Problem::step_depth / Unit::k_groups;
  static constexpr int run = Problem::k_run;
  static constexpr int runs = depth / run;
  static constexpr int run_stride = run * Unit::k_groups;

  // A lane's sums from one product belong to its own columns: so many rows of each line in turn.
  static constexpr int sum_rows = Unit::outputs / Unit::a_lines;

  static CK_DEVICE int slot() { return Unit::a_row(lane_index(), 0); }
  static CK_DEVICE int first_k() { return Unit::k_group(lane_index()) * run; }

  // The row of `a` that this lane supplies, and the rows of the result that it receives.
  static CK_DEVICE int supplied_row(int tile) {
    return tile * Unit::columns + Unit::b_column(lane_index());
  }
  static CK_DEVICE int sum_row(int i) {
    return i / sum_rows * Unit::columns + Unit::c_column(lane_index(), i % sum_rows);
  }
};

}  // namespace ck::streaming
