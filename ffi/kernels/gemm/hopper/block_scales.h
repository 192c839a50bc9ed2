// The scales by which a main loop multiplies the sums of one block of K, before it adds them up.

#pragma once

#include "kernels/gemm/hopper/schedule.h"
#include "kernels/gemm/hopper/sums.h"
#include "kernels/gemm/index_map.h"

namespace ck::hopper {

// How many columns of B share a scale.
template <class Problem, class = void>
constexpr int scale_columns = 1;
template <class Problem>
constexpr int scale_columns<Problem, decltype(void(Problem::scale_columns))> =
    Problem::scale_columns;

// For the maps of a tile's scales and zero points. They lie as the factors were given, even where
// TMA reads a transposed copy of those.
template <class Problem>
CK_DEVICE Factors<Problem> maps_of(const Problem& problem, const Tile& tile) {
  return {problem, tile.batch, tile.group};
}

// The scales of one lane's sums. A factor that has none counts as ones, which cost nothing.
template <class Problem>
class BlockScales {
  static constexpr int slabs = TileSums<Problem>::slabs, groups = Problem::tile_n / 8;
  static constexpr bool has_a = Problem::a_scale_block != 0, has_b = Problem::b_scale_block != 0;

  // Unless each column has its own scale, each span of a tile's columns lies in one block.
  static constexpr bool by_column = has_b && scale_columns<Problem> == 1;
  static constexpr int both = has_b && !by_column ? scale_columns<Problem> | Problem::tile_n : 0;
  static constexpr int span = both ? both & -both : Problem::tile_n;
  static constexpr int spans = Problem::tile_n / span, all_spans = Problem::accumulators * spans;
  static_assert(span % 8 == 0);

 public:
  // Whether a lane has so few scales that it can read them ahead.
  static constexpr bool are_few = (has_a || has_b) && !by_column;

  // Where the lane's scales for a tile's first block of K lie.
  struct Starts {
    u64 rows[2 * slabs], spans[all_spans];
  };

  // For the warpgroup whose rows begin at `row` of the tile.
  static CK_DEVICE Starts find(const Problem& problem, const Tile& tile, int row) {
    Starts found = {};
    if constexpr (has_a) {
      row += tile.row + thread_index() / wave_size % warpgroup_warps * 16 + lane_index() / 4;
      CK_UNROLL
      for (int i = 0; i < 2 * slabs; ++i) {
        const int own = min(row + i / 2 * wgmma_rows + i % 2 * 8, int(problem.m) - 1);
        found.rows[i] = start_of(a_scale_map(problem, tile), own);
      }
    }
    if constexpr (has_b && !by_column) {
      CK_UNROLL
      for (int i = 0; i < all_spans; ++i) {
        const u32 column = min(tile.column + i % spans * span, int(problem.n) - 1);
        found.spans[i] =
            start_of(maps_of(problem, tile).b_scales(i / spans), column / scale_columns<Problem>);
      }
    }
    return found;
  }

  BlockScales() = default;

  // At position `k`. Steps past the end of K multiply zeros, and nothing is stored from beyond the
  // edges.
  CK_DEVICE BlockScales(const Problem& problem, const Tile& tile, const Starts& from, u32 k) {
    k = min(k, u32(tile.k.end) - 1);
    if constexpr (has_a) {
      CK_UNROLL
      for (int i = 0; i < 2 * slabs; ++i) {
        rows_[i] = read(a_scale_map(problem, tile), from.rows[i], k / Problem::a_scale_block);
      }
    }
    if constexpr (by_column) {
      CK_UNROLL
      for (int which = 0; which < Problem::accumulators; ++which) {
        read_columns(problem, tile, which, k / Problem::b_scale_block);
      }
    } else if constexpr (has_b) {
      CK_UNROLL
      for (int i = 0; i < all_spans; ++i) {
        spans_[i] = read(maps_of(problem, tile).b_scales(i / spans), from.spans[i],
                         k / Problem::b_scale_block);
      }
    }
  }

  // What multiplies each sum, where the scales `are_few`.
  struct Products {
    f32 values[2 * slabs * all_spans];

    CK_DEVICE Products of_lane(int lane) const {
      Products theirs;
      CK_UNROLL
      for (int i = 0; i < 2 * slabs * all_spans; ++i) theirs.values[i] = shuffle(values[i], lane);
      return theirs;
    }

    CK_DEVICE f32 of_sum(int slab, int i) const {
      return values[(2 * slab + i / 2 % 2) * all_spans + i / (span / 2)];
    }
  };

  CK_DEVICE Products products() const {
    Products found;
    CK_UNROLL
    for (int i = 0; i < 2 * slabs * all_spans; ++i) {
      found.values[i] = (has_a ? rows_[i / all_spans] : 1) * (has_b ? spans_[i % all_spans] : 1);
    }
    // Multiply now. Otherwise the next loads would need other registers, and copying from those
    // would wait for the loads.
    pin_registers(found.values);
    return found;
  }

  CK_DEVICE f32 of_sum(int slab, int i) const {
    return (has_a ? rows_[2 * slab + i / 2 % 2] : 1) * (has_b ? columns_[i / 4][i % 2] : 1);
  }

 private:
  f32 rows_[2 * slabs], spans_[all_spans];
  Vec<f32, 2> columns_[Problem::accumulators * groups];

  static CK_DEVICE auto a_scale_map(const Problem& problem, const Tile& tile) {
    return strided_map<Factors<Problem>::a_k_major>(problem.a_scale(tile.batch));
  }

  template <class Map>
  static CK_DEVICE u64 start_of(const Map& map, int line) {
    u64 index = map.index(line, 0);
    opaque(index);  // or the compiler would derive it again in every step
    return index;
  }

  template <class Map>
  static CK_DEVICE f32 read(const Map& map, u64 start, u32 block) {
    const u32 offset = map.index(0, block) - map.index(0, 0);
    return convert<f32>(load(map.matrix().address(start) + offset));
  }

  CK_DEVICE void read_columns(const Problem& problem, const Tile& tile, int which, int block) {
    const int first = tile.column + lane_index() % 4 * 2, count = int(problem.n) - first;
    const auto own = maps_of(problem, tile).b_scales(which).moved(first, block);
    CK_UNROLL
    for (int j = 0; j < groups; ++j) {
      Vec<f32, 2>& pair = columns_[which * groups + j];
      if constexpr (Factors<Problem>::b_k_major) {
        pair[0] = convert<f32>(own.template read<1>(8 * j, 0, count - 8 * j)[0]);
        pair[1] = convert<f32>(own.template read<1>(8 * j + 1, 0, count - 8 * j - 1)[0]);
      } else {
        pair = convert<f32>(own.template read<2>(8 * j, 0, count - 8 * j));
      }
    }
  }
};

// Gives a lane the scales of each `depth` values of a tile's K in turn.
//
// Four lanes share their rows. Where scales are few, each of those loads them for one of four
// turns, four turns ahead. No product then waits, and a quarter as many loads contend with `wgmma`
// for the L1.
template <class Problem, int depth>
class ScaleReader {
  using Scales = BlockScales<Problem>;

 public:
  // For the warpgroup whose rows begin at `row` of the tile.
  CK_DEVICE ScaleReader(const Problem& problem, const Tile& tile, int row)
      : problem_(problem), tile_(tile), starts_(Scales::find(problem, tile, row)) {
    if (Scales::are_few && tile.k.steps > 0) ahead_ = read(lane_index() % 4);
  }

  CK_DEVICE auto next() {
    const u32 turn = turn_++;
    if constexpr (Scales::are_few) {
      if (turn % 4 == 0) {
        own_ = ahead_.products();
        ahead_ = read(turn + 4 + lane_index() % 4);
      }
      return own_.of_lane(lane_index() / 4 * 4 + turn % 4);
    } else {
      return read(turn);
    }
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
  const typename Scales::Starts starts_;
  Scales ahead_;
  typename Scales::Products own_;
  u32 turn_ = 0;

  CK_DEVICE Scales read(u32 turn) const {
    return Scales(problem_, tile_, starts_, tile_.k.begin + turn * depth);
  }
};

}  // namespace ck::hopper
