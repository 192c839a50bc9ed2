// The gradients of the arrays that a score function closes over. The score program gives a term of
// each for every score. `Problem::gradient(Index<I>{}, batch)` is where the I-th sum goes.

#pragma once

#include "kernels/attention/tiled/cotangents.h"

namespace ck {

// Calls `add(Index<I>{}, r, c, term)` for each term of the tile at `start`. A hidden one is 0.
template <class Problem, class Pass, class Stage, class Add>
CK_DEVICE void for_each_term(const Pass& pass, int start, bool is_partial, Stage& stage,
                             const Add& add) {
  using Wave = WaveRows<Problem>;
  constexpr int count = Problem::gradients;
  typename Wave::Values terms[count];
  pass.compute(start, stage, [&](const typename Pass::Point& at) {
    pass.scores.for_gradients(at.query, at.key, at.products, at.cotangents,
                              [&](int i, auto... all) {
                                int which = 0;
                                ((terms[which++][at.r][at.c + i] = all), ...);
                              });
  });
  static_for<count>([&](auto which) {
    if (is_partial) pass.hide(start, terms[which]);
    Wave::for_each_value([&](int r, int c) { add(which, r, c, terms[which][r][c]); });
  });
}

// A sum for each query of each head, or with `owns_keys` for each key.
template <class Problem>
CK_DEVICE void tiled_line_sums(const Problem& problem) {
  using T = typename Problem::Accumulator;
  using Wave = WaveRows<Problem>;
  constexpr bool owns_keys = Problem::owns_keys;
  const int length = owns_keys ? problem.n : problem.m;
  const Owner owner = block_owner<Problem>(ceil_div(length, Problem::own_lines), owns_keys);
  const Cotangents<Problem, owns_keys> pass(problem, owner.batch, owner.tile * Problem::own_lines);

  T sums[Problem::gradients][Wave::rows] = {};
  pass.for_each_tile([&](int start, bool is_partial, auto& stage) {
    for_each_term<Problem>(pass, start, is_partial, stage,
                           [&](int which, int r, int, T term) { sums[which][r] += term; });
  });

  static_for<Problem::gradients>([&](auto which) {
    const auto gradient = problem.gradient(which, owner.batch);
    using Stored = typename decltype(gradient)::Element;
    CK_UNROLL
    for (int r = 0; r < Wave::rows; ++r) {
      const T sum = Wave::row_sum(sums[which][r]);
      if (pass.exists(r) && Wave::leads_row()) {
        store(gradient.address(gradient.offset + pass.line(r)), convert<Stored>(sum));
      }
    }
  });
}

// A sum for each query and key, over the heads and the batch entries that share the array. A block
// owns one tile of the sums, and walks over those; the grid's second axis divides them into parts.
//
// For sums along diagonals, the queries are also cut into `folds` of `fold_rows`. Each fold is laid
// over the first, moved up and to the left alike, so that j - i stays the same.
template <class Problem>
CK_DEVICE void tiled_score_sums(const Problem& problem) {
  using T = typename Problem::Accumulator;
  using Wave = WaveRows<Problem>;
  using Pass = Cotangents<Problem, false>;
  using Keys = typename Pass::Others;
  constexpr int run = Wave::run;
  const int m = problem.m, n = problem.n, rows = problem.fold_rows, folds = problem.folds;
  const int shift = (folds - 1) * rows, columns = n + shift;
  const u32 down = ceil_div(rows, Problem::own_lines);
  const Owner owner = block_owner<Problem>(ceil_div(columns, Problem::tile_lines), true);
  const int top = owner.batch % down * Problem::own_lines, left = owner.tile * Problem::tile_lines;

  // Find the folds in which the tile lies within the scores, and this part's share of the steps.
  const int first_fold = ceil_div(max(shift - left, 0), rows);
  const int end_fold = min(ceil_div(m - top, rows), ceil_div(columns - left, rows));
  const bool is_hidden = Problem::is_causal && left - shift >= top + Problem::own_lines;
  const int sharers = problem.sharers, steps = is_hidden ? 0 : (end_fold - first_fold) * sharers;
  const int part = block_index_y(), share = ceil_div(steps, int(problem.parts));
  const auto moved = [&](int i) { return (first_fold + (part * share + i) / sharers) * rows; };
  const auto head = [&](int i) { return problem.sharer(owner.batch / down, part * share + i); };

  typename Wave::Values sums[Problem::gradients] = {};
  const auto step_at = [&](int i) {
    const int start = left - shift + moved(i);
    return typename Keys::Step{problem.k(head(i)), problem.v(head(i)), start, n, true};
  };
  const auto add = [&](int i, int start, bool, auto& stage) {
    const Pass pass(problem, head(i), top + moved(i));
    for_each_term<Problem>(pass, start, true, stage, [&](int which, int r, int c, T term) {
      if (pass.exists(r)) sums[which][r][c] += term;
    });
  };
  Keys::run(steps > 0 ? min(share, steps - part * share) : 0, step_at, add);

  static_for<Problem::gradients>([&](auto which) {
    auto gradient = problem.gradient(which, problem.sharer(owner.batch / down, 0));
    gradient.offset += part * problem.part_stride;
    using Stored = typename decltype(gradient)::Element;
    CK_UNROLL
    for (int i = 0; i < Wave::rows * Wave::columns; i += run) {
      const int r = i / Wave::columns, c = i % Wave::columns;
      const int row = top + Wave::row(r), column = left + Wave::column(c);
      const auto values = convert<Stored>(Pass::part(sums[which], r, c));
      gradient.write(gradient.index(row, column), values, row < rows ? columns - column : 0);
    }
  });
}

// Adds up each diagonal of all the parts of a fold. The first meets row 0 at `first_column`.
template <class Problem>
CK_DEVICE void sum_diagonals(const Problem& problem) {
  const i64 entry = i64{block_index()} * Problem::threads + thread_index();
  if (entry >= problem.entries) return;
  const int rows = problem.rows, columns = problem.columns;
  const int first = entry % problem.diagonals + problem.first_column;
  const auto* fold = problem.sums + entry / problem.diagonals * rows * columns;
  typename Problem::Accumulator sum = 0;
  for (int part = 0; part < problem.parts; ++part, fold += problem.part_stride) {
    for (int row = max(-first, 0); row < min(rows, columns - first); ++row) {
      sum += load(fold + i64{row} * columns + (first + row));
    }
  }
  store(problem.gradient + entry, sum);
}

}  // namespace ck
