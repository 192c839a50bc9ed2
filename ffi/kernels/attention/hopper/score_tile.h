// Applies `Scores` to a warpgroup's sums: the score function, its derivative, masks and dropout.
// The sums' rows are the resident tokens: queries, or keys in the pass that streams queries.

#pragma once

#include "arch/hopper/arithmetic.h"
#include "arch/hopper/hints.h"
#include "kernels/attention/hopper/products.h"
#include "kernels/attention/hopper/schedule.h"
#include "kernels/attention/hopper/statistics.h"
#include "kernels/attention/scores.h"

namespace ck::hopper::attention {

// A lane's two rows of a resident tile, in which packed heads vary faster than tokens.
template <class Problem>
struct Rows {
  int head[2], token[2];
  bool exists[2];

  CK_DEVICE Rows(const Work& work, int first) {
    CK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 row = first + row_of_lane(half), offset = row / Problem::packed_heads;
      head[half] = work.head + row % Problem::packed_heads;
      token[half] = work.tile * Problem::tile_tokens + offset;
      exists[half] = offset < Problem::tile_tokens && token[half] < Problem::resident_length;
    }
  }

  // The row's number in a result of (part, token, head).
  CK_DEVICE i64 number(i64 part, int half) const {
    return (part * Problem::resident_length + token[half]) * Problem::resident_heads + head[half];
  }
};

template <class Problem>
class ScoreTiles {
  using Tile = Sums<Problem::step_rows>;
  // `Scores` takes runs of keys, and a lane has two neighbouring ones unless they are its rows.
  static constexpr int run = Problem::streams_queries ? 1 : 2;
  using Run = Vec<f32, run>;

 public:
  // `heads` are those of Q, for the lane's two rows.
  CK_DEVICE ScoreTiles(const Problem& problem, const Rows<Problem>& rows, int batch,
                       const int (&heads)[2])
      : problem_(problem),
        rows_(rows),
        of_half_{{problem, flat_head<Problem>(batch, heads[0])},
                 {problem, flat_head<Problem>(batch, heads[1])}} {}

  // Turns dot products into scores that lack only the factor `softmax_scale`, which is free there.
  CK_DEVICE void score(const Step& step, Tile& tile) const {
    if constexpr (Problem::has_score) apply_score(step, tile);
    hide(step, -infinity<f32>(), tile);
  }

  CK_DEVICE void drop(const Step& step, Tile& tile) const {
    for_runs(step, [&](int i, const auto& scores, int query, int key) {
      put(tile, i, scores.drop(query, key, take(tile, i)));
    });
  }

  // Takes two groups of dot products that are under way: of Q with K in `tile`, and then of dO with
  // V in `gradients`. Leaves the kept probabilities in the first, and the scaled products'
  // cotangents in the second. `statistics(i)` are those of the query of sum `i`, and `has_origins`
  // tells whether any of the warp's may have an origin.
  template <class StatisticsOf>
  CK_DEVICE void differentiate(const Step& step, Tile& tile, Tile& gradients,
                               StatisticsOf statistics, bool has_origins) const {
    if constexpr (Problem::has_slope || Problem::has_dropout) {
      // Slopes and dropout's bits would need registers of their own to wait for the second group.
      wgmma_wait<0>();
      tile.pin();
      gradients.pin();
      if (!Problem::has_score && has_origins) move_to_origins(tile, statistics);
      for_runs(step, [&](int i, const auto& scores, int query, int key) {
        const Run products = take(tile, i);
        Run probabilities = Problem::has_score ? scores.score(query, key, products) : products;
        Run cotangents = scores.drop(query, key, take(gradients, i));
        CK_UNROLL
        for (int j = 0; j < run; ++j) {
          const Statistics<Problem> own = statistics(i + j);
          if constexpr (Problem::has_dropout) cotangents[j] *= f32(problem_.dropout_scale);
          if constexpr (Problem::has_score) probabilities[j] = own.from_origin(probabilities[j]);
          probabilities[j] = own.probability(probabilities[j], problem_.softmax_scale);
          cotangents[j] = probabilities[j] * (cotangents[j] - own.delta());
        }
        put(tile, i, scores.drop(query, key, probabilities));
        put(gradients, i, scores.pull_back(query, key, products, cotangents));
      });
      hide(step, 0, tile, gradients);
    } else {
      wgmma_wait<1>();
      tile.pin();
      if constexpr (Problem::has_score) {
        apply_score(step, tile);
        CK_UNROLL
        for (int i = 0; i < Tile::count; ++i) tile[i] = statistics(i).from_origin(tile[i]);
      } else if (has_origins) {
        move_to_origins(tile, statistics);
      }
      hide(step, -infinity<f32>(), tile);
      CK_UNROLL
      for (int i = 0; i < Tile::count; ++i) {
        tile[i] = statistics(i).probability(tile[i], problem_.softmax_scale);
      }
      tile.pin();
      // The assembler would wait before the exponentials, which pays only if the group is short.
      if constexpr (Problem::vo_columns > 64) fence_schedule();
      wgmma_wait<0>();
      gradients.pin();
      CK_UNROLL
      for (int i = 0; i < Tile::count; ++i) {
        gradients[i] = tile[i] * (gradients[i] - statistics(i).delta());
      }
      // A row that the score function has emptied has a NaN delta. Hidden keys must not get it.
      if constexpr (Problem::has_score) hide(step, 0, gradients);
    }
  }

 private:
  CK_DEVICE void apply_score(const Step& step, Tile& tile) const {
    const int first = step.token + first_column_of_lane() - rows_.token[0];
    for_runs(step, [&](int i, const auto& scores, int query, int key) {
      if constexpr (Problem::is_relative && Problem::packed_heads == 1) {
        // A lane's two rows meet the same diagonals, so the compiler finds each one's bias once.
        const int along = Tile::column(i) - 8 * Tile::half(i);
        query = 0;
        key = Problem::streams_queries ? -(first + along) : first + along;
      }
      put(tile, i, scores.score(query, key, take(tile, i)));
    });
  }

  // Shifts unscaled products. Only enormous scores need this.
  template <class StatisticsOf>
  CK_DEVICE void move_to_origins(Tile& tile, StatisticsOf statistics) const {
    keep_branch();
    const f32 scale = problem_.scale, reciprocal = native::reciprocal(scale);
    CK_UNROLL
    for (int i = 0; i < Tile::count; ++i) {
      const Statistics<Problem> own = statistics(i);
      if (own.origin() != 0) tile[i] = own.from_origin(tile[i] * scale) * reciprocal;
    }
  }

  template <class... Tiles>
  CK_DEVICE void hide(const Step& step, f32 fill, Tiles&... tiles) const {
    if (!step.is_partial) return;
    keep_branch();
    for_runs(step, [&](int i, const auto& scores, int query, int key) {
      (put(tiles, i, scores.hide(query, key, take(tiles, i), fill)), ...);
    });
  }

  // Calls `visit(i, scores, query, key)` for the run from each sum `i` on.
  template <class Visit>
  CK_DEVICE void for_runs(const Step& step, Visit visit) const {
    constexpr int length = Problem::streams_queries ? Problem::m : Problem::n;
    const int first = step.token + first_column_of_lane();
    static_for<Tile::count / run>([&](auto number) {
      constexpr int i = number * run, half = Tile::half(i);
      const int row = rows_.token[half], column = first + Tile::column(i);
      // Spares the reads of captured arrays their checks of the edge.
      if constexpr (length % Problem::step_rows == 0) assume(length - column >= run);
      const Scores<Problem>& scores = of_half_[Problem::packed_heads > 1 ? half : 0];
      Problem::streams_queries ? visit(i, scores, column, row) : visit(i, scores, row, column);
    });
  }

  static CK_DEVICE Run take(const Tile& tile, int i) {
    Run values;
    CK_UNROLL
    for (int j = 0; j < run; ++j) values[j] = tile[i + j];
    return values;
  }

  static CK_DEVICE void put(Tile& tile, int i, const Run& values) {
    CK_UNROLL
    for (int j = 0; j < run; ++j) tile[i + j] = values[j];
  }

  const Problem& problem_;
  const Rows<Problem>& rows_;
  Scores<Problem> of_half_[2];
};

}  // namespace ck::hopper::attention
