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

// Precedes a single pass. A warpgroup for 64 queries of a head, padding included.
template <class Problem>
CK_DEVICE void prepare_backward(const Problem& problem) {
  constexpr u32 blocks = Problem::padded_queries / wgmma_rows;
  clear_counters(problem);
  const u32 head = block_index() / blocks;
  TileOrigin queries[2];
  Statistics<Problem> statistics[2];
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int token = block_index() % blocks * wgmma_rows + row_of_lane(half);
    queries[half] = {int(head / Problem::heads), token, int(head % Problem::heads)};
    statistics[half] = Statistics<Problem>::find(problem, queries[half]);
  }
  CK_UNROLL
  for (int half = 0; half < 2; ++half) statistics[half].save(problem, queries[half]);

  if constexpr (Problem::adds_atomically) {
    constexpr int size = wgmma_rows * Problem::qk_columns;
    f32* totals = problem.dq_totals + i64(block_index()) * size + 4 * thread_index();
    CK_UNROLL
    for (int i = 0; i < size; i += 4 * warpgroup_threads) store_vec(totals + i, Vec<f32, 4>{});
  }
}

}  // namespace ck::hopper::attention
