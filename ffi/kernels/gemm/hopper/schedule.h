// The schedule of the Hopper GEMM, which `_plan/gemm/hopper.py` chooses.

#pragma once

#include "kernels/gemm/tap_scheduler.h"

namespace ck::hopper {

constexpr int stage_depth_bytes = 128;  // of K, in one stage

template <class Problem>
struct Schedule : DefaultSchedule {
  using Int = int;  // as TMA's coordinates are

  static constexpr int tile_m = Problem::tile_m, tile_n = Problem::tile_n;
  static constexpr int step_depth = stage_depth_bytes / sizeof(typename Problem::A);
  static constexpr int cluster_m = Problem::cluster_m, cluster_n = Problem::cluster_n;
  static constexpr int cluster_k = Problem::cluster_k;
  static constexpr KDivision k_division = KDivision::equal_ranges;
  static constexpr bool overlaps_last_rows = Problem::overlaps_last_rows;
  static constexpr Ragged ragged = ragged_axis<Problem>;

  // A launch of one wave needs no order, and finds its tiles with fewer divisions.
  static constexpr bool persistent = Problem::persistent;
  static constexpr SecondAxis second_axis =
      persistent ? SecondAxis::nothing : SecondAxis::splits_and_products;
  static constexpr TileOrder order =
      persistent ? TileOrder::serpentine_bands : TileOrder::down_columns;
  static_assert(cluster_k == 1 || !persistent, "a cluster adds its sums once");

  static CK_DEVICE WorkGrid<int> grid(const Problem& problem) {
    WorkGrid<int> grid{u32(problem.unit_rows), u32(problem.unit_columns), int(problem.m),
                       int(problem.k)};
    grid.splits = Problem::is_split ? problem.splits : 1;
    grid.part_steps = problem.steps;
    grid.band_rows = problem.band_rows;
    grid.units = problem.units;
    if constexpr (ragged != Ragged::none) grid.group_table = problem.group_table;
    return grid;
  }
};

template <class Problem>
using Scheduler = SchedulerFor<Schedule<Problem>, Problem>;
using Tile = WorkTile<int>;

}  // namespace ck::hopper
