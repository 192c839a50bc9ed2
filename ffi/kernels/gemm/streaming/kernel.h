// The GEMM for a few rows, whose time is that of reading `b` once.
//
// A block covers `strips` strips of columns, with `waves_k` waves on each that take turns along K.
// The blocks of a cluster, and the `splits` of the grid's second axis, take turns likewise.
// `tile_n` counts the columns for which one block runs the epilogue.

#pragma once

#include "kernels/gemm/scheduler.h"
#include "kernels/gemm/streaming/reduction.h"
#include "kernels/gemm/tile_store.h"

namespace ck {
namespace streaming {

// A cluster shares one tile, and a block's step holds one step for each of its waves along K.
template <class Problem>
struct Schedule : DefaultSchedule {
  static constexpr int cluster_k = Problem::cluster;
  static constexpr int tile_m = Problem::tile_m, tile_n = Problem::tile_n * cluster_k;
  static constexpr int step_depth = Problem::step_depth * Problem::waves_k;
  static constexpr KDivision k_division = KDivision::interleaved;
  static constexpr SecondAxis second_axis =
      Problem::splits > 1 ? SecondAxis::splits : SecondAxis::nothing;
  static constexpr bool batched = Problem::batched;
  static constexpr Ragged ragged = ragged_axis<Problem>;

  // Tiles of rows are neighbours in the grid, so that they find the same weights in the L2. Those
  // of groups seldom share any, and the idle ones should come last.
  static constexpr TileOrder order =
      ragged == Ragged::m ? TileOrder::along_rows : TileOrder::down_columns;

  static CK_DEVICE WorkGrid<i64> grid(const Problem& problem) {
    WorkGrid<i64> grid{u32(problem.tiles_m), u32(problem.tiles_n), problem.m, problem.k,
                       Problem::splits};
    if constexpr (ragged == Ragged::m) grid.group_table = problem.group_table;
    return grid;
  }
};

// The epilogue's operands would otherwise add a trip to memory to the end of a short kernel.
template <class Problem>
CK_DEVICE void prefetch_operands(const Problem& problem, const Strip& strip, i64 first_column) {
  constexpr int span = min(Problem::tile_n, 16), spans = Problem::tile_n / span;
  const int row = thread_index() / spans;
  const i64 column = first_column + thread_index() % spans * span;
  if (row >= strip.rows || column >= problem.n) return;
  const Epilogue<Problem> epilogue(problem, strip.batch);
  static_for<Epilogue<Problem>::operand_count>([&](auto i) {
    const auto& operand = get<i.value>(epilogue.operands);
    if (operand.per_row || row == 0) {
      prefetch_l2(operand.address(operand.index(strip.first_row + row, column)));
    }
  });
}

}  // namespace streaming

template <class Problem>
CK_DEVICE void streaming_gemm(const Problem& problem) {
  using namespace streaming;
  using Store = TileStore<Problem>;
  constexpr u32 strips_each = Problem::strips / Problem::accumulators;

  if constexpr (ragged_axis<Problem> == Ragged::m || is_sorted<Problem>) await_previous_kernel();
  const TileScheduler<Schedule<Problem>> scheduler(problem);
  const auto tile = scheduler[0];
  const u32 rank = scheduler.rank();
  const i64 own_column = tile.column + rank * Problem::tile_n;
  if (Store::dismiss_if_idle(problem, tile, own_column)) return;

  const u32 wave = thread_index() / u32{wave_size};
  const u32 strip_index = wave % Problem::strips, wave_k = wave / Problem::strips;
  const Strip strip = {tile.batch,
                       tile.group,
                       int(strip_index / strips_each),
                       tile.row,
                       count_before<Problem::tile_m>(tile.row, tile.row_end),
                       tile.column + strip_index % strips_each * Lanes<Problem>::strip_columns};
  WaveSteps steps = {u32(tile.k.begin) + wave_k * Problem::step_depth, u32(tile.k.end),
                     u32(tile.k.stride)};
  if constexpr (is_sorted<Problem>) steps.end = load(&order_of(problem, strip.which).end);

  struct Memory : Ring<Problem>::Memory {
    Reduction<Problem> reduction;
    typename Store::Scratch scratch;
  };
  static_assert(sizeof(Memory) <= Problem::shared_bytes);
  Memory& memory = shared<Memory>();

  MainLoop<Problem> loop(problem, strip, steps, memory);
  loop.start();
  memory.reduction.prepare(strip.rows);
  prefetch_operands(problem, strip, own_column);
  const auto sums = loop.finish();
  memory.reduction.add(sums, strip_index, wave_k, rank, strip.rows);

  Store store(problem, tile, own_column);
  store.template store_rows<Problem::tile_m>(0, [&](int row, int column) {
    return Store::collect(column, [&](auto length, int which, int column) {
      return memory.reduction.template total<length.value>(which, row, column);
    });
  });
  store.finish_reductions(memory.scratch);
}

}  // namespace ck
