// Turns a grouped GEMM's sizes into the table from which the scheduler hands out its work.
// `_plan/gemm/groups.py` generates the members of `Problem` that are used here.
//
// The sizes are the user's, and may be anything: a negative one counts as 0, and groups stop at
// `extent`. No other kernel reads them.

#pragma once

#include "kernels/gemm/group_table.h"
#include "kernels/gemm/matrix.h"
#include "kernels/prefix_sum.h"

namespace ck {

// Each thread takes some neighbouring groups. Along M, the rows that are left form one more.
template <class Problem, class Scan>
CK_DEVICE void write_spans(const Problem& problem, i64 batch, int thread, Scan prefix_sum) {
  constexpr int threads = Problem::threads;
  constexpr bool cuts_rows = Problem::tile_m != 0;
  const int groups = problem.groups, extent = problem.extent;
  const int share = ceil_div(groups + cuts_rows, threads);
  const int first = thread * share, last = min(first + share, groups + cuts_rows);
  const auto sizes = problem.sizes(batch);
  const auto size_of = [&](int group) {
    return group < groups ? max(load(sizes.address(sizes.offset + group)), 0) : extent;
  };

  i64 own = 0;
  CK_NO_UNROLL
  for (int group = first; group < last; ++group) own += size_of(group);
  const int start = min(prefix_sum(own).earlier, i64{extent});
  const auto for_each_group = [&](auto body) {
    CK_NO_UNROLL
    for (int group = first, begin = start; group < last; ++group) {
      const int end = begin + min(size_of(group), extent - begin);
      body(GroupSpan{min(group, groups - 1), begin, end, group < groups});
      begin = end;
    }
  };

  GroupSpan* spans = reinterpret_cast<GroupSpan*>(problem.table) + batch * problem.slots;
  if constexpr (cuts_rows) {
    constexpr i64 tile_m = Problem::tile_m;
    i64 own_tiles = 0;
    for_each_group(
        [&](GroupSpan whole) { own_tiles += ceil_div(whole.end - whole.begin, tile_m); });
    const PrefixSum tiles = prefix_sum(own_tiles);
    GroupSpan* next = spans + tiles.earlier;
    for_each_group([&](GroupSpan whole) {
      CK_NO_UNROLL
      for (i64 row = whole.begin; row < whole.end; row += tile_m) {
        const int end = min(row + tile_m, i64{whole.end});
        store(next++, GroupSpan{whole.group, int(row), end, whole.has_product});
      }
    });
    CK_NO_UNROLL
    for (i64 idle = tiles.all + thread; idle < problem.slots; idle += threads) {
      store(spans + idle, {});
    }
  } else {
    for_each_group([&](GroupSpan whole) { store(spans + whole.group, whole); });
  }
}

#if !defined(CK_CPU)
template <class Problem>
CK_DEVICE void tabulate_groups(const Problem& problem) {
  await_previous_kernel();
  release_next_kernel();
  write_spans(problem, block_index(), thread_index(),
              [](i64 x) { return block_prefix_sum<Problem::threads>(x); });
}
#else
template <class Problem>
CK_DEVICE void tabulate_groups(const Problem& problem, i64 task) {
  write_spans(problem, task, 0, [](i64 x) { return PrefixSum{0, x}; });
}
#endif

}  // namespace ck
