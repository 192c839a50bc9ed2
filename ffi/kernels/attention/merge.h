// Merges attention over parts of the keys into attention over all of them. Each part is a forward's
// result in the accumulate type, with the parts' axis after the batch. `_plan/attention/merge.py`
// generates the `Problem`.

#pragma once

#include "kernels/attention/scores.h"

namespace ck {

// A thread for each run of a result's row.
template <class Problem>
CK_DEVICE void merge_parts(const Problem& problem) {
  using T = typename Problem::Accumulator;
  constexpr int run = Problem::run, runs = Problem::width / run;
  constexpr int heads = Problem::heads, queries = Problem::queries, parts = Problem::parts;
  constexpr i64 part_rows = i64{heads} * queries;
  await_previous_kernel();
  const i64 thread = i64{block_index()} * Problem::threads + thread_index(), row = thread / runs;
  if (row >= problem.rows) return;

  // A result is (query, head), and the statistics are (head, query).
  const i64 batch = row / part_rows, within = row % part_rows;
  const i64 statistic = within % heads * queries + within / heads;
  const i64 first = batch * parts * part_rows;
  const int column = thread % runs * run;

  // The loads of a batch of parts are in flight together. A part with no visible key has a
  // `log_sum` of infinity, and so has the padding of the last batch.
  const auto for_parts = [&](const auto& use) {
    constexpr int together = ceil_div(parts, ceil_div(parts, 16));
    for (int begin = 0; begin < parts; begin += together) {
      CK_UNROLL
      for (int i = 0; i < together; ++i) {
        const i64 start = first + min(begin + i, parts - 1) * part_rows;
        const T log_sum = load(problem.part_log_sum + start + statistic);
        use(start, load(problem.part_maximum + start + statistic),
            begin + i < parts ? log_sum : infinity<T>());
      }
    }
  };

  T maximum = -infinity<T>();
  for_parts([&](i64, T own, T log_sum) {
    maximum = max(maximum, log_sum == infinity<T>() ? maximum : own);
  });

  T total = 0;
  Vec<T, run> sums = {};
  for_parts([&](i64 start, T own, T log_sum) {
    const T weight = math::exp(log_sum == infinity<T>() ? -log_sum : (own - maximum) + log_sum);
    const auto values =
        load_vec<run>(problem.part_out + (start + within) * Problem::width + column);
    total += weight;
    CK_UNROLL
    for (int i = 0; i < run; ++i) sums[i] += weight * values[i];
  });

  const bool is_empty = total == 0;
  CK_UNROLL
  for (int i = 0; i < run; ++i) {
    sums[i] = is_empty ? output_if_empty<Problem, T>() : sums[i] / total;
  }
  store_vec(problem.out + row * Problem::width + column, convert<typename Problem::Out>(sums));
  if (column == 0) {
    store(problem.maximum + batch * part_rows + statistic, is_empty ? 0 : maximum);
    store(problem.log_sum + batch * part_rows + statistic,
          is_empty ? infinity<T>() : math::log(total));
  }
}

}  // namespace ck
