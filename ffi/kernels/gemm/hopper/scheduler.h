// Which tiles a persistent block computes, and in what order.

#pragma once

#include "arch/device.h"

namespace ck::hopper {

// One block's share of one product, over one split of K.
struct Tile {
  int row, column, batch, split;
};

// The unit of work is a cluster's tiles, which are adjacent. Clusters take units in turn.
template <class Problem>
struct Scheduler {
  static constexpr int cluster_blocks = Problem::cluster_m * Problem::cluster_n;

  const Problem& problem;

  static CK_DEVICE int rank() { return u32(block_index()) % cluster_blocks; }

  // How many tiles this block computes.
  CK_DEVICE int count() const {
    const u32 clusters = u32(block_count()) / cluster_blocks;
    return (u32(problem.units) - u32(block_index()) / cluster_blocks + clusters - 1) / clusters;
  }

  // Units run down a band of a few rows, then across it, so the tiles in flight form a square whose
  // operands the L2 holds. Every other band runs backwards, to start on cached columns.
  CK_DEVICE Tile operator[](int turn) const {
    const u32 clusters = u32(block_count()) / cluster_blocks;
    const u32 unit = u32(block_index()) / cluster_blocks + turn * clusters;
    const u32 rows = problem.unit_rows, columns = problem.unit_columns;
    const u32 band_rows = problem.band_rows, splits = problem.splits;

    const u32 product = unit / (rows * columns), in_product = unit % (rows * columns);
    const u32 band = in_product / (band_rows * columns),
              in_band = in_product % (band_rows * columns);
    const u32 height = min(band_rows, rows - band * band_rows);
    const u32 row = band * band_rows + in_band % height;
    const u32 column = band % 2 ? columns - 1 - in_band / height : in_band / height;

    return {int(row * Problem::cluster_m + rank() % Problem::cluster_m) * Problem::tile_m,
            int(column * Problem::cluster_n + rank() / Problem::cluster_m) * Problem::tile_n,
            int(product / splits), int(product % splits)};
  }
};

}  // namespace ck::hopper
