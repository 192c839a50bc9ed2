// Attention's backward on any chip's matrix units, in passes that each own what they sum. So
// nothing is added atomically, at the price of computing the scores in each.

#pragma once

#include "kernels/attention/tiled/cotangents.h"

namespace ck {

template <class Problem>
CK_DEVICE void tiled_query_gradient(const Problem& problem) {
  using Wave = WaveRows<Problem>;
  using Pass = Cotangents<Problem, false>;
  constexpr int width = Problem::head_dim;
  const Owner owner = block_owner<Problem>(ceil_div(int(problem.m), Problem::own_lines), false);
  const Pass pass(problem, owner.batch, owner.tile * Problem::own_lines);

  typename Wave::template Sums<width> sums = {};
  pass.for_each_tile([&](int start, bool is_partial, auto& stage) {
    typename Wave::Values d_products;
    pass.compute(start, stage, [&](const typename Pass::Point& at) {
      Pass::put(d_products, at.r, at.c,
                pass.scores.pull_back(at.query, at.key, at.products, at.cotangents));
    });
    if (is_partial) pass.hide(start, d_products);
    Wave::template add_weighted<width>(d_products, stage.first, sums);
  });

  const auto d_q = problem.d_q(owner.batch);
  CK_UNROLL
  for (int r = 0; r < Wave::rows; ++r) {
    if (pass.exists(r)) Wave::template store_row<width>(sums, r, problem.scale, d_q, pass.line(r));
  }
}

// Gives the gradient of k, of v, or both if the registers hold both. The grid's second axis divides
// the queries into parts, each with a copy of the results.
template <class Problem>
CK_DEVICE void tiled_key_gradients(const Problem& problem) {
  using Wave = WaveRows<Problem>;
  constexpr bool of_k = Problem::gives_d_k, of_v = Problem::gives_d_v;
  constexpr int k_width = Problem::head_dim, v_width = Problem::value_dim;
  using Pass = Cotangents<Problem, true, of_k>;
  const Owner owner = block_owner<Problem>(ceil_div(int(problem.n), Problem::own_lines), true);
  const i64 first_head = i64{owner.batch} * Problem::group;
  Pass pass(problem, first_head, owner.tile * Problem::own_lines);

  typename Wave::template Sums<k_width> k_sums = {};
  typename Wave::template Sums<v_width> v_sums = {};
  const auto add = [&](int start, bool is_partial, auto& stage) {
    typename Wave::Values d_products;
    auto kept = pass.compute(start, stage, [&](const typename Pass::Point& at) {
      Pass::put(d_products, at.r, at.c,
                pass.scores.pull_back(at.query, at.key, at.products, at.cotangents));
    });
    if (is_partial) pass.hide(start, kept, d_products);
    if constexpr (of_v) Wave::template add_weighted<v_width>(kept, stage.second, v_sums);
    if constexpr (of_k) Wave::template add_weighted<k_width>(d_products, stage.first, k_sums);
  };
  const int part = block_index_y();
  CK_NO_UNROLL
  for (int head = 0; head < Problem::group; ++head) {
    pass.turn_to(first_head + head);
    pass.for_each_tile(add, part, problem.parts);
  }

  auto d_k = problem.d_k(first_head);
  auto d_v = problem.d_v(first_head);
  d_k.offset += part * problem.part_lines * k_width;
  d_v.offset += part * problem.part_lines * v_width;
  const f64 v_factor = problem.dropout_scale / (1 << weight_exponent<Problem>);
  CK_UNROLL
  for (int r = 0; r < Wave::rows; ++r) {
    if (!pass.exists(r)) continue;
    const int key = pass.line(r);
    if constexpr (of_k) Wave::template store_row<k_width>(k_sums, r, problem.scale, d_k, key);
    if constexpr (of_v) Wave::template store_row<v_width>(v_sums, r, v_factor, d_v, key);
  }
}

}  // namespace ck
