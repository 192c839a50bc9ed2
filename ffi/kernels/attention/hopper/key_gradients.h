// The backward pass that keeps keys resident, and sums dK and dV over the queries in a fixed order.
// It holds the scores transposed, so that they too are the A operands of its products.
//
// Where a warpgroup's registers cannot hold both gradients, two share 64 keys, and each sums half
// of the columns.

#pragma once

#include "kernels/attention/hopper/fifth_product.h"
#include "kernels/attention/hopper/pipeline.h"
#include "kernels/attention/hopper/score_tile.h"

namespace ck::hopper::attention {

template <class Problem>
CK_DEVICE void sum_key_gradients(Pipeline<Problem>& pipeline, const Work& work, int consumer) {
  constexpr int parts = Problem::consumers * wgmma_rows / Problem::tile_rows;
  constexpr int key_columns = Problem::qk_columns / parts;
  constexpr int value_columns = Problem::vo_columns / parts;
  const int first_row = consumer / parts * wgmma_rows, part = consumer % parts;

  const Problem& problem = pipeline.problem;
  const Rows<Problem> rows(work, first_row);
  const auto keys = pipeline.resident_qk().from(first_row, 0);
  const auto values = pipeline.resident_vo().from(first_row, 0);
  Walk<Problem> walk(problem, work);
  Sums<key_columns> dk;
  Sums<value_columns> dv;
  dk.fill(0);
  dv.fill(0);

  CK_NO_UNROLL
  for (int left = work.steps; left > 0; --left) {
    const Step step = walk.next();
    const ScoreTiles<Problem> tiles(problem, rows, work.batch, {step.head, step.head});
    Sums<Problem::step_rows> scores, gradients;
    const auto queries = pipeline.await_qk();
    start_dot_products(scores, keys, queries);
    const auto cotangents = pipeline.await_vo();
    start_dot_products(gradients, values, cotangents);
    const StreamedStatistics<Problem> statistics{pipeline.statistics()};
    tiles.differentiate(step, scores, gradients, statistics, statistics.has_origins());

    Weights<typename Problem::Element, Problem::step_rows> probabilities, weights;
    probabilities.round(scores);
    weights.round(gradients);
    weights.pin();
    const auto start_dk = [&] {
      start_weighted_sums(dk, weights, queries.from(0, part * key_columns));
    };
    start_weighted_sums(dv, probabilities, cotangents.from(0, part * value_columns));
    if constexpr (Problem::has_fifth_product) {
      contribute_to_dq(pipeline, consumer, {work.batch, step.token, step.head}, weights, start_dk);
    } else {
      start_dk();
    }
    wgmma_wait<0>();
    dk.pin();
    dv.pin();
    pipeline.qk.release();
    pipeline.vo.release();
  }
  pipeline.resident.release();

  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto store_part = [&](const auto& sums, f32 factor, auto* array, int width) {
      const int first = first_column_of<Problem>(work.head) + part * 2 * sums.count;
      store_row(sums, half, factor, array + rows.number(result_part(problem, work), half) * width,
                first, width, rows.exists[half]);
    };
    store_part(dk, problem.gradient_scale, problem.dk, Problem::head_dim);
    store_part(dv, problem.dropout_scale, problem.dv, Problem::value_dim);
  }
}

template <class Problem>
CK_DEVICE void key_gradients(const Problem& problem) {
  const auto consume = [](Pipeline<Problem>& pipeline, int consumer) {
    for (Work work; pipeline.await_work(work);) sum_key_gradients(pipeline, work, consumer);
  };
  const auto sum_dq = [](auto& pipeline) {
    for (Work work; pipeline.await_work(work);) sum_shares(pipeline, work);
  };
  Pipeline<Problem>(problem).run(consume, sum_dq);
}

}  // namespace ck::hopper::attention
