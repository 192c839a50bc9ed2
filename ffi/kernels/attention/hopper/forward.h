// Attention's forward pass on Hopper. `_plan/attention/hopper.py` generates its `Problem`.
//
// A consumer starts a step's scores together with the previous step's weighted values, and takes
// the softmax of the scores while the values are still being summed.

#pragma once

#include "kernels/attention/hopper/pipeline.h"
#include "kernels/attention/hopper/score_tile.h"
#include "kernels/attention/hopper/softmax.h"

namespace ck::hopper::attention {

template <class Problem>
CK_DEVICE void store_results(const Problem& problem, const Work& work, int consumer, const Softmax& softmax, const Sums<Problem::vo_columns>& result) {
  const Rows<Problem> rows(work, consumer * wgmma_rows);
  const Softmax::Totals totals = softmax.finish();
  const f32 kept = problem.dropout_scale;
  const int part = work.batch * Problem::splits + work.split;
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    store_row(result, half, totals.reciprocal[half] * kept, problem.result + rows.number(work, half) * Problem::value_dim,
              Problem::value_dim, rows.exists[half]);
    if (rows.exists[half] && first_column_of_lane() == 0) {
      const i64 at = i64(flat_head<Problem>(part, rows.head[half])) * Problem::m + rows.token[half];
      store(problem.result_maximum + at, totals.maximum[half]);
      store(problem.result_log_sum + at, totals.log_sum[half]);
    }
  }
}

template <class Problem>
CK_DEVICE void attend_all(Pipeline<Problem>& pipeline, int consumer) {
  const Problem& problem = pipeline.problem;
  const Turns<Problem> turns(consumer);
  const Softmax fresh(ScoreTiles<Problem>::remaining_scale(problem));
  Softmax softmax = fresh;
  Weights<typename Problem::Element, Problem::step_rows> weights = {};
  Sums<Problem::vo_columns> result = {};
  bool has_sums = false;
  Work unfinished = {};  // whose last weights have yet to meet their values; none if it has no steps

  for (Work work; pipeline.await_work(work);) {
    if ((Problem::has_mask || Problem::splits > 1) && work.steps == 0) {
      pipeline.resident.release();
      Sums<Problem::vo_columns> zeros = {};
      store_results(problem, work, consumer, fresh, zeros);
      continue;
    }
    const Rows<Problem> rows(work, consumer * wgmma_rows);
    const ScoreTiles<Problem> tiles(problem, rows, work.batch, rows.head);
    const auto queries = pipeline.resident_qk().from(consumer * wgmma_rows, 0);
    Walk<Problem> walk(problem, work);

    int left = work.steps;
    CK_NO_UNROLL
    do {
      const Step step = walk.next();
      const bool has_values = unfinished.steps > 0;
      Sums<Problem::step_rows> scores;
      const auto keys = pipeline.await_qk();
      turns.await();
      start_dot_products(scores, queries, keys);
      // A block's first step sums whatever the stage holds, since a branch would serialize the products.
      start_weighted_sums(result, weights, pipeline.await_vo(has_values), has_sums);
      turns.pass();

      await_products<1>();
      scores.pin();
      pipeline.qk.release();
      if (left == 1) pipeline.resident.release();
      has_sums = left != work.steps;
      if (left == work.steps) {
        await_products<0>();
        result.pin();
        if (has_values) store_results(problem, unfinished, consumer, softmax, result);
        softmax = fresh;
        unfinished = work;
      }
      tiles.score(step, scores);
      const Vec<f32, 2> factors = softmax.weigh(scores);
      tiles.drop(step, scores);

      await_products<0>();
      result.pin();
      scores.pin();
      pipeline.vo.release(has_values);
      weights.round(scores);
      result.scale_rows(factors);
    } while (--left > 0);
  }

  if (unfinished.steps > 0) {
    start_weighted_sums(result, weights, pipeline.await_vo(), has_sums);
    await_products<0>();
    result.pin();
    store_results(problem, unfinished, consumer, softmax, result);
  }
}

template <class Problem>
CK_DEVICE void attend(Pipeline<Problem>& pipeline, const Work& work, int consumer,
                      const Turns<Problem>& turns) {
  const Problem& problem = pipeline.problem;
  const Rows<Problem> rows(work, consumer * wgmma_rows);
  const ScoreTiles<Problem> tiles(problem, rows, work.batch, rows.head);
  const auto queries = pipeline.resident_qk().from(consumer * wgmma_rows, 0);
  Walk<Problem> walk(problem, work);
  Softmax softmax(tiles.remaining_scale(problem));
  Sums<Problem::step_rows> scores;
  Weights<typename Problem::Element, Problem::step_rows> weights;
  Sums<Problem::vo_columns> result;
  result.fill(0);

  const auto weigh = [&](const Step& step) {
    scores.pin();
    pipeline.qk.release();
    tiles.score(step, scores);
    const Vec<f32, 2> factors = softmax.weigh(scores);
    tiles.drop(step, scores);
    return factors;
  };

  if (work.steps == 0) {
    pipeline.resident.release();
  } else {
    const Step first = walk.next();
    start_dot_products(scores, queries, pipeline.await_qk());
    await_products<0>();
    weigh(first);
    weights.round(scores);

    CK_NO_UNROLL
    for (int left = work.steps - 1; left > 0; --left) {
      const Step step = walk.next();
      const auto keys = pipeline.await_qk();
      turns.await();
      start_dot_products(scores, queries, keys);
      start_weighted_sums(result, weights, pipeline.await_vo());
      turns.pass();

      await_products<1>();
      const Vec<f32, 2> factors = weigh(step);
      await_products<0>();
      result.pin();
      scores.pin();
      pipeline.vo.release();
      weights.round(scores);
      result.scale_rows(factors);
    }

    pipeline.resident.release();
    start_weighted_sums(result, weights, pipeline.await_vo());
    await_products<0>();
    result.pin();
    pipeline.vo.release();
  }

  store_results(problem, work, consumer, softmax, result);
}

template <class Problem>
CK_DEVICE void forward(const Problem& problem) {
  Pipeline<Problem>(problem).run([](Pipeline<Problem>& pipeline, int consumer) {
#if CK_FLAT
 attend_all(pipeline, consumer);
#else
    const Turns<Problem> turns(consumer);
    for (Work work; pipeline.await_work(work);) attend(pipeline, work, consumer, turns);
#endif
  });
}

}  // namespace ck::hopper::attention
