// The scales by which a main loop multiplies the sums of one block of K, before it adds them up.

#pragma once

#include "kernels/gemm/hopper/schedule.h"
#include "kernels/gemm/hopper/sums.h"
#include "kernels/gemm/index_map.h"

namespace ck::hopper {

// How scales are stored: as their factor is, unless the planner says otherwise. It does so where
// it has transposed a factor, or where columns of B share a scale.
template <class Problem, class = void>
struct ScaleLayout {
  static constexpr bool a_k_major = Problem::AMap::k_major, b_k_major = Problem::BMap::k_major;
  static constexpr int columns = 1;
};
template <class Problem>
struct ScaleLayout<Problem, decltype(void(Problem::scale_columns))> {
  static constexpr bool a_k_major = !Problem::transpose_a, b_k_major = Problem::transpose_b;
  static constexpr int columns = Problem::scale_columns;
};

// The index map of B's scales for a tile, in which both coordinates count blocks.
template <class Problem>
CK_DEVICE auto b_scale_map(const Problem& problem, const Tile& tile, int which) {
  constexpr bool k_major = ScaleLayout<Problem>::b_k_major;
  if constexpr (ragged_axis<Problem> == Ragged::m) {
    return strided_map<k_major>(problem.b_scale(tile.batch, which, tile.group));
  } else {
    return strided_map<k_major>(problem.b_scale(tile.batch, which));
  }
}

template <class Problem>
CK_DEVICE auto b_zero_point_map(const Problem& problem, const Tile& tile, int which) {
  constexpr bool k_major = ScaleLayout<Problem>::b_k_major;
  if constexpr (ragged_axis<Problem> == Ragged::m) {
    return strided_map<k_major>(problem.b_zero_point(tile.batch, which, tile.group));
  } else {
    return strided_map<k_major>(problem.b_zero_point(tile.batch, which));
  }
}

// Those of one lane's sums. A factor that has none counts as ones, which cost nothing.
template <class Problem>
class BlockScales {
  using Layout = ScaleLayout<Problem>;
  static constexpr int slabs = TileSums<Problem>::slabs, groups = Problem::tile_n / 8;

 public:
  // At position `k`, for the warpgroup whose rows begin at `row` of the tile. Steps past the end of
  // K multiply zeros, and nothing is stored from beyond the edges.
  CK_DEVICE BlockScales(const Problem& problem, const Tile& tile, int row, u32 k) {
    k = min(k, u32(tile.k.end) - 1);
    if constexpr (Problem::a_scale_block != 0) read_rows(problem, tile, row, k);
    if constexpr (Problem::b_scale_block != 0) {
      const int block = k / Problem::b_scale_block;
      CK_UNROLL
      for (int which = 0; which < Problem::accumulators; ++which) {
        if constexpr (Layout::columns == 1) {
          read_columns(problem, tile, which, block);
        } else {
          read_column_blocks(problem, tile, which, block);
        }
      }
    }
  }

  CK_DEVICE f32 of_sum(int slab, int i) const {
    f32 scale = 1;
    if constexpr (Problem::a_scale_block != 0) scale *= rows_[slab][i / 2 % 2];
    if constexpr (Problem::b_scale_block != 0) scale *= columns_[i / 4][i % 2];
    return scale;
  }

 private:
  Vec<f32, 2> rows_[slabs], columns_[Problem::accumulators * groups];

  CK_DEVICE void read_rows(const Problem& problem, const Tile& tile, int row, u32 k) {
    const auto map = strided_map<Layout::a_k_major>(problem.a_scale(tile.batch));
    row += tile.row + thread_index() / wave_size % warpgroup_warps * 16 + lane_index() / 4;
    CK_UNROLL
    for (int i = 0; i < 2 * slabs; ++i) {
      const int own = min(row + i / 2 * wgmma_rows + i % 2 * 8, int(problem.m) - 1);
      rows_[i / 2][i % 2] = map.template read<1>(own, k / Problem::a_scale_block)[0];
    }
  }

  CK_DEVICE void read_columns(const Problem& problem, const Tile& tile, int which, int block) {
    const int first = tile.column + lane_index() % 4 * 2, count = int(problem.n) - first;
    const auto own = b_scale_map(problem, tile, which).moved(first, block);
    CK_UNROLL
    for (int j = 0; j < groups; ++j) {
      Vec<f32, 2>& pair = columns_[which * groups + j];
      if constexpr (Layout::b_k_major) {
        pair[0] = convert<f32>(own.template read<1>(8 * j, 0, count - 8 * j)[0]);
        pair[1] = convert<f32>(own.template read<1>(8 * j + 1, 0, count - 8 * j - 1)[0]);
      } else {
        pair = convert<f32>(own.template read<2>(8 * j, 0, count - 8 * j));
      }
    }
  }

  // Each span of a tile's columns lies in one block, so a row's two scales are multiplied once.
  CK_DEVICE void read_column_blocks(const Problem& problem, const Tile& tile, int which,
                                    int block) {
    constexpr int both = Layout::columns | Problem::tile_n, span = both & -both;
    static_assert(span % 8 == 0);
    const auto map = b_scale_map(problem, tile, which);
    CK_UNROLL
    for (int first = 0; first < Problem::tile_n; first += span) {
      const u32 column = min(tile.column + first, int(problem.n) - 1);
      const f32 scale = convert<f32>(map.template read<1>(column / Layout::columns, block)[0]);
      CK_UNROLL
      for (int j = first / 8; j < (first + span) / 8; ++j) {
        columns_[which * groups + j] = {scale, scale};
      }
    }
  }
};

}  // namespace ck::hopper
