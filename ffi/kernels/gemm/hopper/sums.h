// How a tile's sums lie in the consumers' registers when the epilogue gets them.

#pragma once

#include "arch/hopper/wgmma.h"

namespace ck::hopper {

// A team of warpgroups lie above one another. Each has some slabs of 64 rows, as `wgmma` leaves
// them, with the accumulators of a pair side by side.
template <class Problem>
struct TileSums {
  using Sum = typename Problem::Accumulator;

  static constexpr int team =
      Problem::ping_pong ? 1 : min(Problem::consumers, Problem::tile_m / wgmma_rows);
  static constexpr int slabs = Problem::tile_m / team / wgmma_rows;
  static constexpr int slab_sums = Problem::tile_n * Problem::accumulators / 2;

  using Sums = Sum[slabs][slab_sums];

  static CK_DEVICE void clear(Sums& sums) {
    CK_UNROLL
    for (int i = 0; i < slabs * slab_sums; ++i) sums[i / slab_sums][i % slab_sums] = 0;
  }
};

}  // namespace ck::hopper
