// Attention's forward on any chip's matrix units. A block owns a tile of queries, and walks over
// the keys that they see with a running maximum and sum.
//
// With few queries, its rows are those of `packed_heads` heads that share their keys, and the
// grid's second axis divides the keys into parts for `merge.h`.

#pragma once

#include "kernels/attention/tiled/blocks.h"

namespace ck {

// The running softmax of one row. Each lane sums only its own columns.
template <class Problem>
class RunningSoftmax {
  using T = typename Problem::Accumulator;
  using Wave = WaveRows<Problem>;
  static constexpr int lift = weight_exponent<Problem>;

 public:
  // With no score function, it is given the products, and their scale joins log2(e).
  CK_DEVICE explicit RunningSoftmax(T scale = 1) : scale_(Problem::has_score ? 1 : scale) {}

  // Turns scores into weights. Returns the factor by which the earlier weights shrink.
  CK_DEVICE T add(typename Wave::Row& row) {
    T highest = maximum_;
    CK_UNROLL
    for (int c = 0; c < Wave::columns; ++c) highest = larger(row[c], highest);
    highest = Wave::over_row(highest, [](T a, T b) { return larger(a, b); });
    const T base = highest == -infinity<T>() ? 0 : highest, rate = scale_ * math::log2_e<T>;
    const T rescale = math::exp2((maximum_ - base) * rate);
    maximum_ = highest;
    sum_ *= rescale;
    CK_UNROLL
    for (int c = 0; c < Wave::columns; ++c) {
      const T exponent = (Problem::has_score ? minus_maximum(row[c], base) : row[c] - base) * rate;
      row[c] = math::exp2(lift ? exponent + lift : exponent);
      sum_ += row[c];
    }
    return rescale;
  }

  struct Totals {
    T maximum, log_sum, inverse;
  };

  CK_DEVICE Totals totals() const {
    const T sum = Wave::row_sum(sum_);
    if (sum == 0) return {0, infinity<T>(), output_if_empty<Problem, T>()};
    return {maximum_ * scale_, math::log(sum / (1 << lift)), 1 / sum};
  }

 private:
  // A NaN may be ignored here, since its weight is NaN.
  static CK_DEVICE T larger(T x, T floor) {
    if constexpr (is_same<T, f32>) return native::at_least(x, floor);
    return max(floor, x);
  }

  T scale_, maximum_ = -infinity<T>(), sum_ = 0;
};

template <class Problem>
CK_DEVICE void tiled_forward(const Problem& problem) {
  using T = typename Problem::Accumulator;
  using Wave = WaveRows<Problem>;
  using Keys = Stream<Problem, typename Problem::K, typename Problem::V>;
  constexpr int pack = Problem::packed_heads, queries = Problem::own_lines / pack;
  constexpr int rows = Wave::rows, run = Wave::run, value_dim = Problem::value_dim;
  static_assert(pack == 1 || Problem::bands == 1, "A lane holds the scores of two heads at most.");

  // Find the block's rows. Those past the end repeat the last query, and are not stored.
  const Owner owner = block_owner<Problem>(ceil_div(int(problem.m), queries), false);
  const int first = owner.tile * queries, present = min(queries, int(problem.m) - first);
  const auto head = [&](int r) { return i64{owner.batch} * pack + Wave::row(r) % pack; };
  const auto query = [&](int r) { return first + min(Wave::row(r) / pack, present - 1); };
  const bool has_rows = Wave::first_row() < present * pack;
  const Scores<Problem> of_heads[2] = {{problem, head(0)}, {problem, head(rows - 1)}};
  const typename Wave::template OwnLines<typename Problem::Q, Problem::head_dim, Problem::holds_own>
      q([&](int r) { return from_line(problem.q(head(r)), query(r)); });

  const i64 batch = i64{owner.batch} * pack;
  const KeyTiles<Problem, queries, Problem::tile_lines> tiles(problem, batch, owner.tile);
  const int part = block_index_y(), share = ceil_div(tiles.count(), int(problem.parts));
  const auto k = problem.k(batch);
  const auto v = problem.v(batch);

  RunningSoftmax<Problem> softmax[rows];
  CK_UNROLL
  for (int r = 0; r < rows; ++r) softmax[r] = RunningSoftmax<Problem>(problem.scale);
  typename Wave::template Sums<value_dim> sums = {};

  const auto step_at = [&](int i) {
    const ScoreTile tile = tiles[part * share + i];
    const int start = tile.index * Problem::tile_lines;
    return typename Keys::Step{k, v, start, int(problem.n), tile.is_partial};
  };
  const auto attend = [&](int, int start, bool is_partial, typename Keys::Stage& stage) {
    if (!has_rows) return;
    auto values = Wave::products(q, stage.first);
    const auto map = [&](int r, const auto& function) {
      Wave::template map_runs<run>(values[r], [&](int c, const Vec<T, run>& x) {
        return function(of_heads[r % 2], query(r), start + Wave::column(c), x);
      });
    };
    CK_UNROLL
    for (int r = 0; r < (Problem::has_score ? rows : 0); ++r) {
      map(r, [](auto& scores, int i, int j, auto x) { return scores.score(i, j, x); });
    }
    if (is_partial) {
      CK_UNROLL
      for (int r = 0; r < rows; ++r) {
        map(r, [](auto& scores, int i, int j, auto x) {
          return scores.hide(i, j, x, -infinity<T>());
        });
      }
    }
    CK_UNROLL
    for (int r = 0; r < rows; ++r) {
      Wave::template scale_row<value_dim>(sums, r, softmax[r].add(values[r]));
      map(r, [](auto& scores, int i, int j, auto x) { return scores.drop(i, j, x); });
    }
    Wave::template add_weighted<value_dim>(values, stage.second, sums);
  };
  Keys::run(min(share, tiles.count() - part * share), step_at, attend);

  CK_UNROLL
  for (int r = 0; r < rows; ++r) {
    const auto totals = softmax[r].totals();
    if (Wave::row(r) >= present * pack) continue;
    auto out = problem.out(head(r));
    out.offset += part * problem.part_rows * value_dim;
    const T factor = totals.inverse * T(problem.dropout_scale);
    Wave::template store_row<value_dim>(sums, r, factor, out, query(r));
    if (Wave::leads_row()) {
      const i64 at = problem.maximum(head(r)).index(query(r), 0) + part * problem.part_rows;
      store(problem.maximum(0).address(at), totals.maximum);
      store(problem.log_sum(0).address(at), totals.log_sum);
    }
  }
}

}  // namespace ck
