// The small launches before a pass, which fill the scratch that it reads or adds to.

#pragma once

#include "kernels/attention/hopper/statistics.h"

namespace ck::hopper::attention {

// A counter of the work that is taken, for each pass. Launched with two threads or more.
template <class Problem>
CK_DEVICE void clear_counters(const Problem& problem) {
  await_previous_kernel();
  if (block_index() == 0 && thread_index() < 2) store(problem.counters + thread_index(), 0);
}

// A thread for each query of each head, padding included.
template <class Problem>
CK_DEVICE void prepare_backward(const Problem& problem) {
  constexpr u32 threads = Problem::threads, blocks = Problem::padded_queries / threads;
  clear_counters(problem);
  const u32 head = block_index() / blocks;
  const int query = block_index() % blocks * threads + thread_index();
  Statistics<Problem> statistics{};
  if (query < Problem::m) {
    const i64 at = i64(head) * Problem::m + query;
    statistics = statistics.from(load(problem.maximum + at), load(problem.log_sum + at),
                                 load(problem.delta + at));
  }
  CK_UNROLL
  for (int i = 0; i < statistics.count; ++i) {
    store(problem.statistics + statistics.place(head, i, query), statistics.values[i]);
  }

  if constexpr (Problem::adds_atomically) {
    f32* totals = problem.dq_totals + i64(block_index()) * threads * Problem::qk_columns;
    CK_UNROLL
    for (int i = 0; i < Problem::qk_columns; i += 4) {
      store_vec(totals + i * threads + 4 * thread_index(), Vec<f32, 4>{});
    }
  }
}

}  // namespace ck::hopper::attention
