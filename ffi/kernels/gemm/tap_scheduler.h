// The scheduler of a convolution's image gradient, whose stride phases each have their own K.

#pragma once

#include "kernels/gemm/scheduler.h"

namespace ck {

// Whether a tile may have fewer taps to sum than the schedule has steps for.
template <class Problem, class = void>
constexpr bool has_own_depths = false;
template <class Problem>
constexpr bool has_own_depths<Problem, decltype(void(Problem::has_own_depths))> = true;

// Ends each tile's part of K with the taps of its phase, which may leave it no step.
template <class Schedule, class Problem>
class TapScheduler : public TileScheduler<Schedule> {
  using Int = typename Schedule::Int;

 public:
  CK_DEVICE explicit TapScheduler(const Problem& problem)
      : TileScheduler<Schedule>(problem), problem_(problem) {}

  CK_DEVICE WorkTile<Int> operator[](int turn) const {
    WorkTile<Int> tile = TileScheduler<Schedule>::operator[](turn);
    tile.k.end = problem_.windows(tile.batch).columns;
    const int left = max(int(tile.k.end - tile.k.begin), 0);
    tile.k.steps = min(tile.k.steps, ceil_div(left, Schedule::step_depth));
    return tile;
  }

 private:
  const Problem& problem_;
};

template <class Schedule, class Problem>
using SchedulerFor =
    Conditional<has_own_depths<Problem>, TapScheduler<Schedule, Problem>, TileScheduler<Schedule>>;

}  // namespace ck
