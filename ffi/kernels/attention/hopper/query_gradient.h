// The backward pass that keeps queries resident, and sums dQ over the keys in a fixed order.

#pragma once

#include "kernels/attention/hopper/pipeline.h"
#include "kernels/attention/hopper/score_tile.h"

namespace ck::hopper::attention {

template <class Problem>
CK_DEVICE void sum_query_gradient(Pipeline<Problem>& pipeline, const Work& work, int consumer) {
  const Problem& problem = pipeline.problem;
  const Rows<Problem> rows(work, consumer * wgmma_rows);
  const ScoreTiles<Problem> tiles(problem, rows, work.batch, rows.head);
  const auto queries = pipeline.resident_qk().from(consumer * wgmma_rows, 0);
  const auto cotangents = pipeline.resident_vo().from(consumer * wgmma_rows, 0);
  Walk<Problem> walk(problem, work);
  Sums<Problem::qk_columns> result;
  result.fill(0);

  Statistics<Problem> statistics[2];
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const u32 head = flat_head<Problem>(work.batch, rows.head[half]);
    const int query = min(rows.token[half], Problem::m - 1);
    CK_UNROLL
    for (int i = 0; i < Statistics<Problem>::count; ++i) {
      statistics[half].values[i] =
          load(problem.statistics + Statistics<Problem>::place(head, i, query));
    }
  }

  const bool has_origins = any_lane(statistics[0].origin() != 0 || statistics[1].origin() != 0);

  CK_NO_UNROLL
  for (int left = work.steps; left > 0; --left) {
    const Step step = walk.next();
    Sums<Problem::step_rows> scores, gradients;
    const auto keys = pipeline.await_qk();
    start_dot_products(scores, queries, keys);
    start_dot_products(gradients, cotangents, pipeline.await_vo());
    tiles.differentiate(
        step, scores, gradients, [&](int i) { return statistics[scores.half(i)]; }, has_origins);
    pipeline.vo.release();

    Weights<typename Problem::Element, Problem::step_rows> weights;
    weights.round(gradients);
    start_weighted_sums(result, weights, keys);
    wgmma_wait<0>();
    result.pin();
    pipeline.qk.release();
  }
  pipeline.resident.release();

  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    store_row(result, half, problem.gradient_scale,
              problem.dq + rows.number(result_part(problem, work), half) * Problem::head_dim,
              first_column_of<Problem>(work.head), Problem::head_dim, rows.exists[half]);
  }
}

template <class Problem>
CK_DEVICE void query_gradient(const Problem& problem) {
  Pipeline<Problem>(problem).run([](Pipeline<Problem>& pipeline, int consumer) {
    for (Work work; pipeline.await_work(work);) sum_query_gradient(pipeline, work, consumer);
  });
}

}  // namespace ck::hopper::attention
