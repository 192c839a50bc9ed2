// What every backward pass starts with: a tile's probabilities, computed again from the forward's
// statistics, and the cotangents of its scores. A block may own queries or keys.

#pragma once

#include "kernels/attention/tiled/blocks.h"

namespace ck {

template <class T>
struct QueryStatistics {
  T maximum, log2_sum, delta;
};

template <class Problem>
CK_DEVICE auto statistics_of(const Problem& problem, i64 batch, int query) {
  using T = typename Problem::Accumulator;
  const auto at = [&](const auto& matrix) { return load(matrix.address(matrix.index(query, 0))); };
  return QueryStatistics<T>{at(problem.maximum(batch)),
                            at(problem.log_sum(batch)) * math::log2_e<T>, at(problem.delta(batch))};
}

// The side loader that brings the statistics of a tile's queries.
template <class Problem>
struct StatisticsLoader {
  using T = typename Problem::Accumulator;
  static constexpr int lines = Problem::tile_lines;
  static_assert(lines <= Problem::threads);

  struct alignas(16) Tile {
    T maximum[lines], log2_sum[lines], delta[lines];
  };

  CK_DEVICE void fetch(int start, int end) {
    held = statistics_of(*problem, batch, min(start + thread_index() % lines, end - 1));
  }

  CK_DEVICE void commit(Tile& tile) const {
    if (thread_index() >= lines) return;
    store(tile.maximum + thread_index(), held.maximum);
    store(tile.log2_sum + thread_index(), held.log2_sum);
    store(tile.delta + thread_index(), held.delta);
  }

  const Problem* problem;
  i64 batch;
  QueryStatistics<T> held;
};

// The scores of one head against a block's own lines, from `first` on. Those past the end repeat
// the last. Without `wants_cotangents` it gives only the probabilities.
template <class Problem, bool owns_keys, bool wants_cotangents = true>
class Cotangents {
  using T = typename Problem::Accumulator;
  using Wave = WaveRows<Problem>;
  using Values = typename Wave::Values;
  using Q = typename Problem::Q;
  using K = typename Problem::K;
  using V = typename Problem::V;
  using DOut = typename Problem::DOut;
  template <class Matrix, int width>
  using Own = typename Wave::template OwnLines<Matrix, width, Problem::holds_own>;

 public:
  using Others = Conditional<owns_keys, Stream<Problem, Q, DOut, StatisticsLoader<Problem>>,
                             Stream<Problem, K, V>>;

  // Functions take runs of keys, and a lane's run is one of queries if its block owns keys.
  static constexpr int run = owns_keys ? 1 : Wave::run;
  using Run = Vec<T, run>;

  // One run of a tile. A hidden key has a probability of 0, but may have any cotangent.
  struct Point {
    int r, c, query, key;
    Run products, cotangents;
  };

  CK_DEVICE Cotangents(const Problem& problem, i64 batch, int first)
      : scores(problem, batch),
        problem_(problem),
        batch_(batch),
        first_(first),
        end_(owns_keys ? problem.n : problem.m),
        own_first_([&](int r) { return own<0>(r); }),
        own_second_([&](int r) { return own<1>(r); }) {
    CK_UNROLL
    for (int r = 0; r < (owns_keys ? 0 : Wave::rows); ++r) {
      statistics_[r] = statistics_of(problem, batch, line(r));
    }
  }

  // Moves on to another head of the same keys.
  CK_DEVICE void turn_to(i64 batch) {
    scores = Scores<Problem>(problem_, batch);
    batch_ = batch;
  }

  CK_DEVICE int line(int r) const { return min(first_ + Wave::row(r), end_ - 1); }
  CK_DEVICE bool exists(int r) const { return first_ + Wave::row(r) < end_; }
  CK_DEVICE bool wave_has_rows() const { return first_ + Wave::first_row() < end_; }

  // Calls `body(start, is_partial, stage)` for each tile of other lines that meets the own ones,
  // or for that `part` of those tiles.
  template <class Body>
  CK_DEVICE void for_each_tile(const Body& body, int part = 0, int parts = 1) const {
    constexpr int own_lines = Problem::own_lines, lines = Problem::tile_lines;
    const auto each = [&](int, int start, bool is_partial, typename Others::Stage& stage) {
      if (wave_has_rows()) body(start, is_partial, stage);
    };
    const auto stream = [&](const auto& tiles, auto first, auto second, int end, auto... side) {
      const int share = ceil_div(tiles.count(), parts), skipped = part * share;
      const auto step_at = [&](int i) {
        const ScoreTile tile = tiles[skipped + i];
        return typename Others::Step{first, second, tile.index * lines, end, tile.is_partial};
      };
      Others::run(min(share, tiles.count() - skipped), step_at, each, side...);
    };
    if constexpr (owns_keys) {
      stream(QueryTiles<Problem, lines, own_lines>(problem_, batch_, first_ / own_lines),
             problem_.q(batch_), problem_.d_out(batch_), problem_.m,
             StatisticsLoader<Problem>{&problem_, batch_, {}});
    } else {
      stream(KeyTiles<Problem, own_lines, lines>(problem_, batch_, first_ / own_lines),
             problem_.k(batch_), problem_.v(batch_), problem_.n);
    }
  }

  // Calls `use(point)` for each run of the tile at `start`. Returns the probabilities that dropout
  // keeps, raised by `weight_exponent`. None of them is hidden yet.
  template <class Use>
  CK_DEVICE Values compute(int start, typename Others::Stage& stage, const Use& use) const {
    const Values products = Wave::products(own_first_, stage.first);
    Values d_weights = {}, kept;
    if constexpr (wants_cotangents) d_weights = Wave::products(own_second_, stage.second);
    for_each_run(start, [&](int r, int c, int query, int key) {
      const QueryStatistics<T> row = statistics(stage, r, c);
      Point point = {r, c, query, key, part(products, r, c), {}};
      const Run values = scores.score(query, key, point.products);
      const Run d_kept = scores.drop(query, key, part(d_weights, r, c));
      Run p;
      CK_UNROLL
      for (int i = 0; i < run; ++i) {
        p[i] = math::exp2(minus_maximum(values[i], row.maximum) * math::log2_e<T> - row.log2_sum);
        const T d_p = Problem::has_dropout ? d_kept[i] * T(problem_.dropout_scale) : d_kept[i];
        point.cotangents[i] = p[i] * (d_p - row.delta);
        p[i] *= 1 << weight_exponent<Problem>;
      }
      put(kept, r, c, scores.drop(query, key, p));
      use(point);
    });
    return kept;
  }

  // Clears the values whose keys are not visible.
  template <class... Tiles>
  CK_DEVICE void hide(int start, Tiles&... tiles) const {
    for_each_run(start, [&](int r, int c, int query, int key) {
      (put(tiles, r, c, scores.hide(query, key, part(tiles, r, c), T{0})), ...);
    });
  }

  static CK_DEVICE Run part(const Values& values, int r, int c) {
    Run part;
    CK_UNROLL
    for (int i = 0; i < run; ++i) part[i] = values[r][c + i];
    return part;
  }

  static CK_DEVICE void put(Values& values, int r, int c, const Run& part) {
    CK_UNROLL
    for (int i = 0; i < run; ++i) values[r][c + i] = part[i];
  }

  Scores<Problem> scores;

 private:
  template <int which>
  CK_DEVICE auto own(int r) const {
    if constexpr (owns_keys && which == 0) return from_line(problem_.k(batch_), line(r));
    if constexpr (owns_keys && which == 1) return from_line(problem_.v(batch_), line(r));
    if constexpr (!owns_keys && which == 0) return from_line(problem_.q(batch_), line(r));
    if constexpr (!owns_keys && which == 1) return from_line(problem_.d_out(batch_), line(r));
  }

  template <class Body>
  CK_DEVICE void for_each_run(int start, const Body& body) const {
    CK_UNROLL
    for (int i = 0; i < Wave::rows * Wave::columns / run; ++i) {
      const int r = i % Wave::rows, c = i / Wave::rows * run, other = start + Wave::column(c);
      body(r, c, owns_keys ? other : line(r), owns_keys ? line(r) : other);
    }
  }

  CK_DEVICE QueryStatistics<T> statistics(typename Others::Stage& stage, int r, int c) const {
    if constexpr (owns_keys) {
      const int first = Wave::column(c - c % Wave::run);
      const auto at = [&](const T* all) { return load_vec<Wave::run>(all + first)[c % Wave::run]; };
      return {at(stage.maximum), at(stage.log2_sum), at(stage.delta)};
    } else {
      return statistics_[r];
    }
  }

  const Problem& problem_;
  i64 batch_;
  const int first_, end_;
  const Own<Conditional<owns_keys, K, Q>, Problem::head_dim> own_first_;
  const Own<Conditional<owns_keys, V, DOut>, Problem::value_dim> own_second_;
  QueryStatistics<T> statistics_[Wave::rows];
};

}  // namespace ck
