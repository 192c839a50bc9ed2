// The kernels around a main loop that splits K: one clears the sums to which the parts are added
// atomically, and one adds up stored parts, in order, and runs the epilogue once.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/tile_store.h"

namespace ck {

template <class Problem>
CK_DEVICE void clear_parts(const Problem& problem) {
  const i64 stride = i64{Problem::threads} * block_count();
  for (i64 i = i64{Problem::threads} * block_index() + thread_index(); i < problem.count;
       i += stride) {
    store(problem.data + i, typename Problem::Accumulator{});
  }
}

template <class Problem>
CK_DEVICE void finish_parts(const Problem& problem) {
  using Store = TileStore<Problem>;
  constexpr int run = Problem::store_run;

  const u32 tiles_m = ceil_div(problem.m, Problem::tile_m);
  const u32 tiles_n = ceil_div(problem.n, Problem::tile_n);
  const i64 batch = block_index() / tiles_n / tiles_m;
  const i64 first_row = i64{block_index() / tiles_n % tiles_m} * Problem::tile_m;
  const i64 first_column = i64{block_index() % tiles_n} * Problem::tile_n;

  await_previous_kernel();
  Store tile(problem, batch, 0, first_row, first_column);
  tile.template store_rows<Problem::tile_m>(0, [&](int row, int column) {
    const int count = count_before<run>(first_column + column, problem.n);
    typename Store::Products products = {};
    CK_UNROLL
    for (int which = 0; which < Problem::accumulators; ++which) {
      const auto part = problem.part(batch, which);
      const i64 index = part.index(first_row + row, first_column + column);
      for (int copy = 0; copy < problem.copies; ++copy) {
        add_to(products[which], part.template read<run>(index + copy * problem.copy_stride, count));
      }
    }
    return products;
  });
  tile.finish_sums(shared<typename Store::Scratch>());
}

}  // namespace ck
