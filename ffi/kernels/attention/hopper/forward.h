// Attention's forward pass on Hopper. `_plan/attention/hopper.py` generates its `Problem`.
//
// A consumer starts a step's scores together with the previous step's weighted values, even where
// those belong to its previous tile of queries. So one loop body serves every step, and the user's
// functions are compiled once.

#pragma once

#include "kernels/attention/hopper/pipeline.h"
#include "kernels/attention/hopper/score_tile.h"
#include "kernels/attention/hopper/softmax.h"

namespace ck::hopper::attention {

// Ping-pong: the consumers start their products in turn, so that each one's exponentials run while
// the tensor cores serve the others.
template <int Consumers>
class PingPong {
 public:
  CK_DEVICE explicit PingPong(int consumer) : consumer_(consumer) {
    if (consumer == Consumers - 1) pass();
  }

  CK_DEVICE void await() const {
    if constexpr (Consumers > 1) sync_named_barrier<2 * warpgroup_threads>(1 + consumer_);
  }

  CK_DEVICE void pass() const {
    if constexpr (Consumers > 1) {
      arrive_at_named_barrier<2 * warpgroup_threads>(consumer_ == Consumers - 1 ? 1
                                                                                : 2 + consumer_);
    }
  }

 private:
  int consumer_;
};

template <class Problem>
CK_DEVICE void store_results(const Problem& problem, const Work& work, int consumer,
                             const Softmax& softmax, const Sums<Problem::vo_columns>& sums) {
  const Rows<Problem> rows(work, consumer * wgmma_rows);
  const Softmax::Totals totals = softmax.finish(output_if_empty<Problem, f32>());
  const int part = result_part(problem, work);
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    store_row(sums, half, totals.reciprocal[half] * f32(problem.dropout_scale),
              problem.result + rows.number(part, half) * Problem::value_dim,
              first_column_of<Problem>(work.head), Problem::value_dim, rows.exists[half]);
    if (rows.exists[half] && first_column_of_lane() == 0) {
      const i64 at = i64(flat_head<Problem>(part, rows.head[half])) * Problem::m + rows.token[half];
      store(problem.result_maximum + at, totals.maximum[half]);
      store(problem.result_log_sum + at, totals.log_sum[half]);
    }
  }
}

template <class Problem>
CK_DEVICE void attend(Pipeline<Problem>& pipeline, int consumer) {
  const Problem& problem = pipeline.problem;
  const PingPong<Problem::consumers> turns(consumer);
  const Softmax fresh(problem.softmax_scale);
  Softmax softmax = fresh;
  Weights<typename Problem::Element, Problem::step_rows> weights = {};
  Sums<Problem::vo_columns> sums = {};
  bool has_sums = false;
  // The work whose last weights have yet to meet their values. There is none if it has no steps.
  Work unfinished = {};

  for (Work work; pipeline.await_work(work);) {
    if ((Problem::has_mask || Problem::splits > 1) && work.steps == 0) {
      pipeline.resident.release();
      store_results(problem, work, consumer, fresh, {});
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
      const bool has_values = unfinished.steps > 0, is_first = left == work.steps;
      Sums<Problem::step_rows> scores;
      const auto keys = pipeline.await_qk();
      turns.await();
      start_dot_products(scores, queries, keys);
      // A block's very first step has no values, and makes sums that are never used.
      discard_products(!has_values);
      start_weighted_sums(sums, weights, pipeline.await_vo(has_values), has_sums);
      turns.pass();
      has_sums = !is_first;

      wgmma_wait<1>();
      scores.pin();
      pipeline.qk.release();
      if (left == 1) pipeline.resident.release();
      if (is_first) {
        wgmma_wait<0>();
        sums.pin();
        if (has_values) store_results(problem, unfinished, consumer, softmax, sums);
        softmax = fresh;
        unfinished = work;
      }
      tiles.score(step, scores);
      const Vec<f32, 2> factors = softmax.weigh(scores);
      tiles.drop(step, scores);

      // The assembler moves this wait up, and mixes the exponentials with what follows. Holding it
      // here costs 3 to 6%.
      wgmma_wait<0>();
      sums.pin();
      scores.pin();
      pipeline.vo.release_if(has_values);
      weights.round(scores);
      sums.scale_rows(factors);
    } while (--left > 0);
  }

  if (unfinished.steps > 0) {
    start_weighted_sums(sums, weights, pipeline.await_vo(), has_sums);
    wgmma_wait<0>();
    sums.pin();
    store_results(problem, unfinished, consumer, softmax, sums);
  }
}

template <class Problem>
CK_DEVICE void forward(const Problem& problem) {
  Pipeline<Problem>(problem).run(
      [](Pipeline<Problem>& pipeline, int consumer) { attend(pipeline, consumer); });
}

}  // namespace ck::hopper::attention
