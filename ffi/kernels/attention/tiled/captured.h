// The gradients of the arrays that a score function closes over. The score program gives a term of
// each for every score. `Problem::gradient(Index<I>{}, batch)` is where the I-th sum goes.

#pragma once

#include "kernels/attention/tiled/cotangents.h"

namespace ck {

// Calls `add(Index<I>{}, r, c, term)` for the terms of the tile at `start`, or 0 where it is
// hidden.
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
// owns one tile of the scores, and walks over those.
template <class Problem>
CK_DEVICE void tiled_score_sums(const Problem& problem) {
  using T = typename Problem::Accumulator;
  using Wave = WaveRows<Problem>;
  using Pass = Cotangents<Problem, false>;
  using Keys = typename Pass::Others;
  constexpr int run = Wave::run;
  const int m = problem.m, n = problem.n;
  const u32 down = ceil_div(m, Problem::own_lines), across = ceil_div(n, Problem::tile_lines);
  const Owner owner = block_owner<Problem>(across, true);
  const int first = owner.batch % down * Problem::own_lines,
            start = owner.tile * Problem::tile_lines;
  const auto sharer = [&](int i) { return problem.sharer(owner.batch / down, i); };

  typename Wave::Values sums[Problem::gradients] = {};
  const bool is_hidden = Problem::is_causal && start >= first + Problem::own_lines;
  const auto step_at = [&](int i) {
    return typename Keys::Step{problem.k(sharer(i)), problem.v(sharer(i)), start, n, true};
  };
  Keys::run(is_hidden ? 0 : problem.sharers, step_at, [&](int i, int, bool, auto& stage) {
    for_each_term<Problem>(Pass(problem, sharer(i), first), start, true, stage,
                           [&](int which, int r, int c, T term) { sums[which][r][c] += term; });
  });

  static_for<Problem::gradients>([&](auto which) {
    const auto gradient = problem.gradient(which, sharer(0));
    using Stored = typename decltype(gradient)::Element;
    CK_UNROLL
    for (int i = 0; i < Wave::rows * Wave::columns; i += run) {
      const int r = i / Wave::columns, c = i % Wave::columns;
      const int query = first + Wave::row(r), key = start + Wave::column(c);
      const auto values = convert<Stored>(Pass::part(sums[which], r, c));
      gradient.write(gradient.index(query, key), values, query < m ? n - key : 0);
    }
  });
}

}  // namespace ck
