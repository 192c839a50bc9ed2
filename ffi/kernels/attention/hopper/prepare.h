// The small launches before a pass, which fill the scratch that it reads or adds to.

#pragma once

#include "kernels/attention/hopper/statistics.h"

namespace ck::hopper::attention {

// Clears each pass's counter of the work that blocks have taken. It needs two threads.
template <class Problem>
CK_DEVICE void clear_counters(const Problem& problem) {
  await_previous_kernel();
  if (block_index() == 0 && thread_index() < 2) store(problem.counters + thread_index(), 0);
}

// The dot product of two rows of values, by four neighbouring lanes.
template <int Width, class T>
CK_DEVICE f32 dot_by_four(const T* left, const T* right) {
  constexpr int run = 16 / sizeof(T);
  f32 total = 0;
  CK_UNROLL
  for (int first = 0; first < Width; first += 4 * run) {
    const int own = first + lane_index() % 4 * run, column = min(own, Width - run);
    const Vec<T, run> a = load_vec<run>(left + column), b = load_vec<run>(right + column);
    f32 sum = 0;
    CK_UNROLL
    for (int i = 0; i < run; ++i) sum = native::fma(convert<f32>(a[i]), convert<f32>(b[i]), sum);
    total += own == column ? sum : 0;
  }
  total += shuffle_xor(total, 1);
  return total + shuffle_xor(total, 2);
}

template <class Problem>
CK_DEVICE Statistics<Problem> find_statistics(const Problem& problem, u32 head, int query) {
  const i64 at = i64(head) * Problem::m + query;
  const f32 maximum = load(problem.maximum + at), log_sum = load(problem.log_sum + at);
  if constexpr (Problem::finds_deltas) {
    const i64 token = i64(head / Problem::heads) * Problem::m + query;
    const i64 start = (token * Problem::heads + head % Problem::heads) * Problem::value_dim;
    const f32 delta = dot_by_four<Problem::value_dim>(problem.d_out + start, problem.out + start);
    return Statistics<Problem>::from(maximum, log_sum, delta);
  } else {
    return Statistics<Problem>::from(maximum, log_sum, load(problem.delta + at));
  }
}

// A warpgroup for 64 queries of a head, padding included.
template <class Problem>
CK_DEVICE void prepare_backward(const Problem& problem) {
  constexpr u32 blocks = Problem::padded_queries / wgmma_rows;
  clear_counters(problem);
  const u32 head = block_index() / blocks;
  const int first = block_index() % blocks * wgmma_rows;
  Statistics<Problem> statistics[2];
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    statistics[half] =
        find_statistics(problem, head, min(first + row_of_lane(half), Problem::m - 1));
  }
  CK_UNROLL
  for (int i = 0; i < 2 * Statistics<Problem>::count; ++i) {
    const int half = i % 2, kind = i / 2, query = first + row_of_lane(half);
    if (lane_index() % 4 == kind) {
      store(problem.statistics + Statistics<Problem>::place(head, kind, query),
            query < Problem::m ? statistics[half].values[kind] : 0);
    }
  }

  if constexpr (Problem::adds_atomically) {
    constexpr int size = wgmma_rows * Problem::qk_columns;
    f32* totals = problem.dq_totals + i64(block_index()) * size + 4 * thread_index();
    CK_UNROLL
    for (int i = 0; i < size; i += 4 * warpgroup_threads) store_vec(totals + i, Vec<f32, 4>{});
  }
}

}  // namespace ck::hopper::attention
