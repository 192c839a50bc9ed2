// Writes the `Order` of a group index, and copies the columns of `a` into that order. One block of
// threads serves each block of scales. No position depends on timing, so neither does any sum.
// `_plan/gemm/sorting.py` generates the members of `Problem` that are used here.

#pragma once

#include "kernels/gemm/streaming/order.h"
#include "kernels/prefix_sum.h"

namespace ck::streaming {

// Copies one column of `a`, or else zeros. Several rows' loads are in flight at once.
template <class Problem>
CK_DEVICE void copy_column(const Problem& problem, int which, int from, int to, bool exists) {
  constexpr int together = 8;
  const auto a = problem.a(0);
  auto* copy = problem.sorted_a + which * problem.m * Problem::order_length + to;
  CK_NO_UNROLL
  for (i64 first = 0; first < problem.m; first += together) {
    const int rows = count_before<together>(first, problem.m);
    typename Problem::A::Element values[together];
    static_for<together>([&](int i) {
      values[i] = a.template read<1>(a.index(first + i, from), exists && i < rows)[0];
    });
    static_for<together>([&](int i) {
      if (i < rows) store(copy + (first + i) * Problem::order_length, values[i]);
    });
  }
}

template <class Problem>
CK_DEVICE void sort_rows(const Problem& problem) {
  constexpr int threads = Problem::threads, blocks = Problem::blocks, piece = Problem::piece;
  constexpr int each = ceil_div(Problem::k, threads);
  static_assert(blocks <= threads && each <= 64);
  const int thread = thread_index(), own = block_index(), which = block_index_y();
  auto& order = reinterpret_cast<Order<Problem::order_length, piece>*>(problem.order)[which];

  auto& sizes = shared<Vec<i32, threads>>();
  store(&sizes[thread], 0);
  sync_block();
  await_previous_kernel();
  release_next_kernel();

  // Counts the rows of the earlier blocks, and marks those of its own.
  const auto index = problem.b_index(0, which);
  i32 named[each];
  static_for<each>([&](int i) {
    named[i] = load(index.address(index.offset + min(thread + i * threads, Problem::k - 1)));
  });
  u64 marks = 0;
  static_for<each>([&](int i) {
    if (thread + i * threads >= Problem::k) return;
    const int block = max(min(named[i], blocks - 1), 0);
    if (block < own) atomic_add(&sizes[block], 1);
    marks |= u64{block == own} << i;
  });
  sync_block();

  // One scan serves both: the marks in its low word, and the earlier blocks' room in its high one.
  const auto padded = [](int size) { return ceil_div(size, piece) * piece; };
  const PrefixSum sums =
      block_prefix_sum<threads>(i64{padded(load(&sizes[thread]))} << 32 | count_ones(marks));
  const int begin = sums.all >> 32, size = i32(sums.all), end = begin + padded(size);
  CK_NO_UNROLL
  for (int at = begin + i32(sums.earlier); marks; marks &= marks - 1, ++at) {
    store(&order.rows[at], thread + count_ones(~marks & (marks - 1)) * threads);
  }
  if (own == blocks - 1 && thread == 0) store(&order.end, end);
  sync_block();

  CK_NO_UNROLL
  for (int at = begin + thread; at < end; at += threads) {
    const bool exists = at < begin + size;
    const int row = load(&order.rows[exists ? at : begin]);
    if (!exists) store(&order.rows[at], row);
    if (at % piece == 0) store(&order.blocks[at / piece], own);
    copy_column(problem, which, row, at, exists);
  }
}

}  // namespace ck::streaming
