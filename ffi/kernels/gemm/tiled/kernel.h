// The portable GEMM: each block multiplies one tile on whatever matrix unit the plan names, then
// passes the accumulators through shared memory to an epilogue that stores whole rows.
//
// `_plan/gemm/tiled.py` generates `Problem`.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/tap_scheduler.h"
#include "kernels/gemm/tile_store.h"
#include "kernels/gemm/tiled/main_loop.h"

namespace ck {

template <class Problem>
struct TiledSchedule : DefaultSchedule {
  static constexpr int tile_m = Problem::tile_m, tile_n = Problem::tile_n;
  static constexpr int step_depth = Problem::tile_k, chiplets = Problem::chiplets;
  static constexpr TileOrder order = TileOrder::bands;
  static constexpr SecondAxis second_axis = SecondAxis::splits;
  static constexpr Ragged ragged = ragged_axis<Problem>;

  static CK_DEVICE WorkGrid<i64> grid(const Problem& problem) {
    const u32 rows = row_tiles(problem), columns = ceil_div(problem.n, tile_n);
    WorkGrid<i64> grid{rows, columns, problem.m, problem.k};
    grid.part_steps = u64(problem.split_depth) / step_depth;
    grid.band_rows = min(rows, 8u);
    if constexpr (ragged != Ragged::none) grid.group_table = problem.group_table;
    if constexpr (ragged == Ragged::k) grid.splits = problem.splits;
    return grid;
  }
};

// Some rows of a tile's accumulators, on their way from the lanes that summed them to the threads
// that store them.
template <class Problem>
struct alignas(16) Slab {
  using T = typename Problem::Accumulator;
  static constexpr int chunk = 16 / sizeof(T);
  static constexpr int stride = Problem::slab_stride;

  T values[Problem::accumulators * Problem::slab_rows * stride];

  // Readers of two chunks each would meet in the banks but for a gap after every eighth chunk.
  static CK_DEVICE int offset(int which, int row, u32 column) {
    return (which * Problem::slab_rows + row) * stride + column + column / (8 * chunk) * chunk;
  }
};

// Writes the bands of `totals` that make up slab number `pass`.
template <class Problem, int pass>
CK_DEVICE void fill_slab(Slab<Problem>& slab, const typename MainLoop<Problem>::Totals& totals) {
  using Wave = WaveProduct<Problem>;
  constexpr int bands = Problem::slab_rows / Wave::band_rows;
  constexpr int run = Problem::Unit::output_run;
  const Wave wave;
  auto* own = slab.values + slab.offset(0, wave.own_row(), wave.own_column());
  Wave::for_each_sum([&](int which, int i, int j, int e) {
    if (i / bands != pass || e % run != 0) return;
    const auto runs = split<Problem::Unit::outputs / run>(totals[which][i][j]);
    const int step = slab.offset(which, Wave::row_step(i % bands, e), Wave::column_step(j, e));
    store_vec(own + step, runs[e / run]);
  });
}

template <StepOrder order = StepOrder::phased, class Problem>
CK_DEVICE void tiled_gemm(const Problem& problem) {
  using Loop = MainLoop<Problem>;
  using Store = TileStore<Problem>;
  union Memory {
    typename Loop::Ring ring;
    Slab<Problem> slab;
    typename Store::Scratch sums;
  };
  static_assert(sizeof(Memory) <= Problem::shared_bytes, "The plan has miscounted.");
  Memory& memory = shared<Memory>();

  constexpr bool is_grouped = ragged_axis<Problem> != Ragged::none;
  if constexpr (is_grouped) await_previous_kernel();
  auto tile = SchedulerFor<TiledSchedule<Problem>, Problem>(problem)[0];
  if (Store::dismiss_if_idle(problem, tile, tile.column)) return;
  // An empty range of K takes one step, of zeros. A branch around the loop would spill on RDNA 3.
  if constexpr (is_grouped) tile.k.steps = max(tile.k.steps, 1);
  typename Loop::Totals totals = {};
  if (!has_own_depths<Problem> || tile.k.steps > 0) {
    Loop::template run<order>(problem, tile, memory.ring, totals);
  }

  // The loop stays rolled, so that a long epilogue is compiled and fetched once.
  Store store(problem, tile, tile.column);
  constexpr int passes = Problem::tile_m / Problem::slab_rows;
  CK_NO_UNROLL
  for (int pass = 0; pass < passes; ++pass) {
    sync_block();
    static_for<passes>([&](auto known) {
      if (pass == known) fill_slab<Problem, known.value>(memory.slab, totals);
    });
    sync_block();
    const int first_row = pass * Problem::slab_rows;
    store.template store_rows<Problem::slab_rows>(first_row, [&](int row, int column) {
      return Store::collect(column, [&](auto length, int which, int column) {
        const int offset = memory.slab.offset(which, row - first_row, column);
        return load_vec<length.value>(memory.slab.values + offset);
      });
    });
  }
  store.finish_reductions(memory.sums);
}

}  // namespace ck
