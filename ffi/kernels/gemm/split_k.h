// The kernels around a main loop that splits K: one clears the sums to which the parts are added
// atomically, and one adds up stored parts, in order, and runs the epilogue once. The second also
// serves an epilogue that pairs columns which no one tile holds.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/scheduler.h"
#include "kernels/gemm/tile_store.h"
#include "kernels/gemm/windows.h"  // for a convolution's generated `stored_row`

namespace ck {

template <class Problem>
CK_DEVICE void clear_parts(const Problem& problem) {
  const i64 stride = i64{Problem::threads} * block_count();
  for (i64 i = i64{Problem::threads} * block_index() + thread_index(); i < problem.count;
       i += stride) {
    store(problem.data + i, typename Problem::Accumulator{});
  }
}

// No two tiles read the same memory, so they simply follow it.
template <class Problem>
struct FinishSchedule : DefaultSchedule {
  static constexpr int tile_m = Problem::tile_m, tile_n = Problem::tile_n;
  static constexpr TileOrder order = TileOrder::along_rows;

  static CK_DEVICE WorkGrid<i64> grid(const Problem& problem) {
    return {u32(ceil_div(problem.m, tile_m)), u32(ceil_div(problem.n, tile_n)), problem.m};
  }
};

// The block's threads form `teams`. One thread would wait for memory once for every few parts, so
// where there are many, each team adds up its share of them, and then the shares are added.
template <class Problem>
CK_DEVICE void finish_parts(const Problem& problem) {
  using Store = TileStore<Problem>;
  using Products = typename Store::Products;
  constexpr int run = Problem::store_run;
  constexpr int teams = Problem::threads * run / (Problem::tile_m * Problem::tile_n);

  const auto work = TileScheduler<FinishSchedule<Problem>>(problem)[0];
  const i64 batch = work.batch, first_row = work.row, first_column = work.column;

  const auto share = [&](int team, int row, int column) {
    return Store::collect(first_column + column, [&](auto length, int which, i64 column) {
      const int count = count_before<length.value>(column, problem.n);
      const auto part = problem.part(batch, which);
      const i64 index = part.index(first_row + row, column);
      Vec<typename Problem::Accumulator, length.value> total = {};
      for (int turn = 0; turn < ceil_div(problem.copies, teams); ++turn) {
        const int copy = turn * teams + team;
        const int wanted = teams == 1 || copy < problem.copies ? count : 0;
        add_to(total, part.template read<length.value>(index + copy * problem.copy_stride, wanted));
      }
      return total;
    });
  };

  await_previous_kernel();
  Store tile(problem, work, first_column);
  if constexpr (teams == 1) {
    tile.template store_rows<Problem::tile_m>(
        0, [&](int row, int column) { return share(0, row, column); });
    tile.finish_reductions(shared<typename Store::Scratch>());
  } else {
    constexpr u32 runs = Problem::tile_n / run;
    struct Memory {
      Products shares[teams][Problem::tile_m][runs];
      typename Store::Scratch scratch;
    };
    Memory& memory = shared<Memory>();
    const u32 place = thread_index() % runs, row = thread_index() / runs % Problem::tile_m;
    const u32 team = thread_index() / runs / Problem::tile_m;
    if (first_row + row < work.row_end) {
      store(&memory.shares[team][row][place], share(team, row, place * run));
    }
    sync_block();
    tile.template store_rows<Problem::tile_m>(0, [&](int row, int column) {
      Products total = load(&memory.shares[0][row][column / run]);
      CK_UNROLL
      for (int other = 1; other < teams; ++other) {
        const Products term = load(&memory.shares[other][row][column / run]);
        CK_UNROLL
        for (int i = 0; i < Epilogue<Problem>::product_count; ++i) add_to(total[i], term[i]);
      }
      return total;
    });
    tile.finish_reductions(memory.scratch);
  }
}

}  // namespace ck
