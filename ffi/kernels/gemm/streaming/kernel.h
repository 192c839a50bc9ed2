// The GEMM for a few rows, whose time is that of reading `b` once.
//
// A block covers `strips` strips of columns, with `waves_k` waves on each that take turns along K.
// The blocks of a cluster, and the `splits` of the grid's second axis, take turns likewise.
// `tile_n` counts the columns for which one block runs the epilogue.

#pragma once

#include "kernels/gemm/streaming/reduction.h"
#include "kernels/gemm/tile_store.h"

namespace ck {
namespace streaming {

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
  constexpr u32 cluster = Problem::cluster, strips_each = Problem::strips / Problem::accumulators;

  // Tiles of rows are neighbours in the grid, so that they find the same weights in the L2.
  const u32 rank = block_index() % cluster, tile = block_index() / cluster;
  const u32 tiles_m = problem.tiles_m, tiles_n = problem.tiles_n;
  const u32 batch = Problem::batched ? tile / tiles_m / tiles_n : 0;
  const i64 first_row = i64{tile % tiles_m} * Problem::tile_m;
  const i64 first_column = i64{tile / tiles_m - batch * tiles_n} * Problem::tile_n * cluster;
  const i64 own_column = first_column + rank * Problem::tile_n;

  const u32 wave = thread_index() / u32{wave_size};
  const u32 strip_index = wave % Problem::strips, wave_k = wave / Problem::strips;
  const Strip strip = {batch, int(strip_index / strips_each), first_row,
                       count_before<Problem::tile_m>(first_row, problem.m),
                       first_column + strip_index % strips_each * Lanes<Problem>::strip_columns};
  const u32 split = Problem::splits > 1 ? block_index_y() : 0;
  const u32 part = (split * cluster + rank) * Problem::waves_k + wave_k;
  const u32 parts = Problem::splits * cluster * Problem::waves_k;

  struct Memory {
    Reduction<Problem> reduction;
    typename Store::Scratch scratch;
  };
  static_assert(sizeof(Memory) == Problem::shared_bytes);
  Memory& memory = shared<Memory>();

  MainLoop<Problem> loop(problem, strip, {part, parts});
  loop.start();
  memory.reduction.prepare(strip.rows);
  prefetch_operands(problem, strip, own_column);
  const auto sums = loop.finish();
  memory.reduction.add(sums, strip_index, wave_k, rank, strip.rows);

  Store store(problem, batch, split, first_row, own_column);
  store.template store_rows<Problem::tile_m>(0, [&](int row, int column) {
    typename Store::Products products;
    CK_UNROLL
    for (int which = 0; which < Problem::accumulators; ++which) {
      products[which] = memory.reduction.template total<Problem::store_run>(which, row, column);
    }
    return products;
  });
  store.finish_sums(memory.scratch);
}

}  // namespace ck
