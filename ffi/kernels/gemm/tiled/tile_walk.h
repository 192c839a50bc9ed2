// Which runs of a factor's tile each thread loads, where they lie, and how much of each exists.
//
// Lines beyond the matrix repeat lines within it, since their products are never stored. So only
// the tile at the end of K needs masks.

#pragma once

#include "kernels/gemm/index_map.h"
#include "kernels/gemm/scheduler.h"
#include "kernels/gemm/tiled/shared_tile.h"

namespace ck {

// The lines of a factor that one block multiplies, and its range of K. A loader fetches the tiles
// of that from the last to the first.
struct Panel {
  i64 first_line, line_end;
  KRange<i64> k;
};

// The tile of K that a loader is to fetch. One that `is_void` lies outside the block's range: it
// reads as zeros and touches no memory, which saves a loop the branch.
struct Source {
  i64 k;
  bool is_void = false;
};

// The lines that a tile has room for. Where threads lie across the lines, that is a power of two.
template <class Map>
constexpr int padded_lines(int lines) {
  int padded = Map::k_major ? lines : 1;
  while (padded < lines) padded *= 2;
  return padded;
}

struct Unswizzled {
  static CK_DEVICE Place swizzled(Place place) { return place; }
};

// Deals a tile out to the threads in *tasks*: `stack` runs of `run` values, one below the other as
// the matrix is stored. Neighbouring threads take neighbouring runs, as `Order` swizzles them.
template <class Problem, class Map, int lines, int run, int stack, class Order = Unswizzled>
class TileWalk {
  using Offset = typename Problem::TileOffset;
  static constexpr bool k_major = Map::k_major;
  static constexpr int depth = Problem::tile_k;
  static constexpr int threads = Problem::threads;
  static constexpr u32 runs_per_row = (k_major ? depth : padded_lines<Map>(lines)) / run;
  static constexpr int total = padded_lines<Map>(lines) * depth / (run * stack);

 public:
  static constexpr bool uses_buffer_loads = Map::template uses_buffer_loads<run, Offset>;
  static constexpr int tasks = ceil_div(total, threads);

  CK_DEVICE TileWalk(const Map& map, const Panel& panel)
      : panel_(first_tile(map, panel)), end_(panel.k.end) {
    const int present = count_before<lines>(panel.first_line, panel.line_end);
    CK_UNROLL
    for (int task = 0; task < tasks; ++task) {
      const Place wanted = Order::swizzled({own().line + step(task).line, own().k + step(task).k});
      const int line = wanted.line < present ? wanted.line : 0;
      CK_UNROLL
      for (int level = 0; level < levels; ++level) {
        positions_[task][level] = panel_.template position<Offset>(line, wanted.k + level);
      }
      // Unless runs divide the rows, one may hang over the last line.
      widths_[task] = k_major || Map::alignment >= run ? run : present - line;
      if constexpr (Map::gathers_k) {
        const i64 last_tile = panel.k.begin + i64{panel.k.steps - 1} * depth;
        CK_UNROLL
        for (int level = 0; level < stack; ++level) look_up(last_tile, task, level);
      }
    }
  }

  static CK_DEVICE bool is_idle() { return total < threads && thread_index() >= total; }
  static CK_DEVICE Place own() { return place(thread_index() % u32{threads}); }
  static CK_DEVICE Place step(int task) { return place(task * threads); }

  // The origin for one level of the block's tile at `k`, and where a task's run lies from there.
  CK_DEVICE Map tile(i64 k, int level) const { return panel_.moved(0, k + level / levels); }
  CK_DEVICE auto position(int task, int level) const {
    if constexpr (Map::gathers_k) {
      return panel_.in_row(positions_[task][0], rows_[task][level]);
    } else {
      return positions_[task][level % levels];
    }
  }

  // Call this after requesting that run of the tile at `k`. Gathered rows are looked up a step
  // ahead.
  CK_DEVICE void advance(i64 k, int task, int level) { look_up(k - depth, task, level); }

  // How many values of that run exist. A swizzle moves k alike in all of a thread's tasks.
  template <bool masked>
  CK_DEVICE int count(i64 k, int level, int task) const {
    if constexpr (!masked) return widths_[task];
    const int left = count_before<depth>(k, end_) - Order::swizzled(own()).k - step(task).k - level;
    return k_major ? left : left > 0 ? widths_[task] : 0;
  }

 private:
  // A position for each level of a stack lets them all share one buffer resource.
  static constexpr int levels = uses_buffer_loads ? stack : 1;

  static CK_DEVICE Map first_tile(const Map& map, const Panel& panel) {
    if constexpr (uses_buffer_loads) return map.moved(panel.first_line, 0).uniform();
    return map.moved(panel.first_line, 0);
  }

  // A k that is negative, or past the end, is never read. The last stands in for it.
  CK_DEVICE void look_up(i64 k, int task, int level) {
    if constexpr (Map::gathers_k) {
      const Place wanted = Order::swizzled({own().line + step(task).line, own().k + step(task).k});
      const u32 last = max(end_ - 1, i64{0});
      rows_[task][level] = panel_.number(min(u32(k) + wanted.k + level, last));
    }
  }

  static CK_DEVICE Place place(u32 position) {
    if constexpr (is_amd && !k_major && stack < run && runs_per_row > 8 && stack > 1) {
      // Short stacks are written by more than 8 lanes at once. Those fill 8 whole chunks.
      constexpr u32 stacks = run / stack, groups = runs_per_row / 8;
      const u32 group = position / (8 * stacks);
      return {int((group % groups * 8 + position % 8) * run),
              int(group / groups * run + position / 8 % stacks * stack)};
    }
    const int row = position / runs_per_row * stack, column = position % runs_per_row * run;
    return k_major ? Place{row, column} : Place{column, row};
  }

  const Map panel_;
  const i64 end_;
  typename Map::template Position<Offset> positions_[tasks][levels];
  int widths_[tasks];
  i32 rows_[tasks][stack];
};

}  // namespace ck
