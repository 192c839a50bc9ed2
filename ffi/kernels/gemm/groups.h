// Turns a grouped GEMM's sizes into the table from which the scheduler hands out its work.
// `_plan/gemm/groups.py` generates the members of `Problem` that are used here.
//
// The sizes are the user's, and may be anything: a negative one counts as 0, and groups stop at
// `extent`. No other kernel reads them.

#pragma once

#include "kernels/gemm/group_table.h"
#include "kernels/gemm/matrix.h"

namespace ck {

// The sum of `x` over the lanes before this one.
template <int lanes>
CK_DEVICE i64 sum_of_earlier_lanes(i64 x, int lane) {
  i64 total = x;
  CK_UNROLL
  for (int distance = 1; distance < lanes; distance *= 2) {
    const i64 earlier = shuffle(total, max(lane - distance, 0));
    if (lane >= distance) total += earlier;
  }
  return total - x;
}

// Each lane takes some neighbouring groups. Along M, the rows that are left form one more.
// The loops stay rolled: the kernel's time is mostly that of fetching its code.
template <class Problem>
CK_DEVICE void write_spans(const Problem& problem, i64 batch, int lane) {
  constexpr int lanes = Problem::threads;
  constexpr bool cuts_rows = Problem::tile_m != 0;
  const int groups = problem.groups, extent = problem.extent;
  const int share = ceil_div(groups + cuts_rows, lanes);
  const int first = lane * share, last = min(first + share, groups + cuts_rows);
  const auto sizes = problem.sizes(batch);
  const auto size_of = [&](int group) {
    return group < groups ? max(load(sizes.address(sizes.offset + group)), 0) : extent;
  };

  i64 own = 0;
  CK_NO_UNROLL
  for (int group = first; group < last; ++group) own += size_of(group);
  const int start = min(sum_of_earlier_lanes<lanes>(own, lane), i64{extent});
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
    i64 tiles = 0;
    for_each_group([&](GroupSpan whole) { tiles += ceil_div(whole.end - whole.begin, tile_m); });
    int slot = sum_of_earlier_lanes<lanes>(tiles, lane);
    for_each_group([&](GroupSpan whole) {
      CK_NO_UNROLL
      for (i64 row = whole.begin; row < whole.end; row += tile_m) {
        const int end = min(row + tile_m, i64{whole.end});
        store(spans + slot++, GroupSpan{whole.group, int(row), end, whole.has_product});
      }
    });
    const int used = shuffle(slot, lanes - 1);
    CK_NO_UNROLL
    for (i64 idle = used + lane; idle < problem.slots; idle += lanes) store(spans + idle, {});
  } else {
    for_each_group([&](GroupSpan whole) { store(spans + whole.group, whole); });
  }
}

#if defined(CK_NVIDIA) || defined(CK_AMD) || defined(CK_EMULATED)
template <class Problem>
CK_DEVICE void tabulate_groups(const Problem& problem) {
  await_previous_kernel();
  release_next_kernel();
  write_spans(problem, block_index(), lane_index());
}
#else
template <class Problem>
CK_DEVICE void tabulate_groups(const Problem& problem, i64 task) {
  write_spans(problem, task, 0);
}
#endif

}  // namespace ck
