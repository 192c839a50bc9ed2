// The way from global to shared memory: TMA copies boxes of a factor into a stage.

#pragma once

#include "arch/hopper/tma.h"
#include "arch/hopper/wgmma.h"
#include "kernels/gemm/hopper/schedule.h"

namespace ck::hopper {

// An index map, as in `index_map.h`, that TMA follows: the factor is one matrix of a tensor map,
// whose third coordinate runs over the products of the batch and the layers of a stack.
// `_plan/gemm/hopper_operands.py` generates the methods of `Problem` that give these maps.
template <bool is_k_major>
struct BoxMap {
  static constexpr bool k_major = is_k_major;

  const TensorMap& tensor;
  int matrix;

  // Starts to copy the box at (line, k). The other arguments are those of `tma_load`.
  template <bool multicast>
  CK_DEVICE void copy_box(int line, int k, SharedAddress to, Barrier arrived, u16 ranks) const {
    const BoxOrigin at = k_major ? BoxOrigin{k, line, matrix} : BoxOrigin{line, k, matrix};
    tma_load<multicast>(to, tensor, at, arrived, ranks);
  }
};

// One factor's part of a stage: `Lines` rows of A or columns of B, in boxes of `BoxLines`.
// `Sharers` blocks of the cluster, whose ranks are `RankStride` apart, need the same part; each
// copies some rows of every box, for all of them.
template <class T, class Map, int Lines, int BoxLines, int Sharers, int RankStride>
struct TmaLoader {
  static constexpr bool k_major = Map::k_major;
  static constexpr int depth = stage_depth_bytes / sizeof(T);
  static constexpr int bytes = Lines * stage_depth_bytes;
  static constexpr int box_bytes = BoxLines * stage_depth_bytes;
  static constexpr int box_rows = k_major ? BoxLines : depth;
  static constexpr int row_bytes = box_bytes / box_rows;

  // Loads the step at `k` of the lines from `first` on, which exist up to `end`.
  static CK_DEVICE void load(SharedAddress to, const Map& map, int first, int end, int k,
                             Barrier filled, int rank) {
    constexpr int pattern = ((1 << Sharers * RankStride) - 1) / ((1 << RankStride) - 1);
    const int share = u32(rank) / RankStride % Sharers, row = share * (box_rows / Sharers);
    const u16 ranks = pattern << (rank - share * RankStride);
    CK_UNROLL
    for (int box = 0; box < Lines / BoxLines; ++box) {
      // TMA makes zeros more slowly than it copies, by 12% of a whole GEMM where tiles overhang by
      // two boxes. Nothing is stored from beyond the edge, so any values serve there.
      const int start = box > 0 && first + box * BoxLines < end ? first + box * BoxLines : first;
      map.template copy_box<(Sharers > 1)>(k_major ? start + row : start, k_major ? k : k + row,
                                           to + box * box_bytes + row * row_bytes, filled, ranks);
    }
  }

  // The `wgmma` descriptor of the part that begins at `start`.
  static CK_DEVICE u64 descriptor(SharedAddress start) {
    return matrix_descriptor<row_bytes, k_major ? 0 : box_bytes>(start);
  }

  // The offset of the values for one `wgmma` of the stage, from the line `first` on.
  static constexpr CK_DEVICE u32 offset(int first, int instruction) {
    constexpr int stride = k_major ? wgmma_depth_bytes : wgmma_depth_bytes / sizeof(T) * row_bytes;
    return first * stage_depth_bytes + instruction * stride;
  }
};

}  // namespace ck::hopper
