// The GEMM on the CPU, made for a few rows: a task reads its columns of `b` once, for up to
// `tile_m` rows. It takes all of K, so no result depends on the number of threads.

#pragma once

#include "cpu/gemm_product.h"
#include "cpu/kernel.h"
#include "kernels/gemm/epilogue.h"

namespace ck {
namespace cpu_gemm {

// Runs the epilogue down each run of columns. A summed result gets one row for the tile.
template <class Problem, class Sums>
CK_DEVICE void finish(const Problem& problem, const Tile& tile, const Sums& sums) {
  using Steps = Epilogue<Problem>;
  const Steps steps(problem, tile.batch);
  for (int first = 0; first < tile.columns; first += granule) {
    const i64 column = tile.first_column + first;
    const int count = count_before<granule>(first, tile.columns);
    typename Steps::template Outputs<granule> totals = {};
    const auto for_each_sum = [](auto body) {
      static_for<Steps::result_count>([&](auto i) {
        if constexpr (Steps::template StoreAt<i.value>::kind == StoreKind::sum) body(i);
      });
    };

    for (int i = 0; i < tile.rows; ++i) {
      const i64 row = tile.first_row + i;
      typename Steps::template Products<granule> products;
      for (int which = 0; which < Problem::accumulators; ++which) {
        products[which] = load_vec<granule>(sums[which] + tile.place(i, first));
      }
      const auto outputs = Steps::template apply<granule>(
          products, steps.template read<granule>(row, column, count));
      steps.template write<granule>(row, column, outputs, count);
      for_each_sum([&](auto j) { add_to(get<j.value>(totals), get<j.value>(outputs)); });
    }
    for_each_sum([&](auto j) {
      steps.template write_result<j.value>(tile.first_row / Problem::tile_m, column,
                                           get<j.value>(totals), count);
    });
  }
}

}  // namespace cpu_gemm

// `tile_n` is a multiple of `granule`, and at most `most_columns`.
template <class Problem>
CK_DEVICE void gemm_task(const Problem& problem, i64 task) {
  using namespace cpu_gemm;
  const i64 tiles_m = ceil_div(problem.m, Problem::tile_m);
  const i64 tiles_n = ceil_div(problem.n, problem.tile_n);
  Tile tile;
  tile.batch = task / tiles_m / tiles_n;
  tile.first_row = task % tiles_m * Problem::tile_m;
  tile.first_column = task / tiles_m % tiles_n * problem.tile_n;
  tile.rows = count_before<Problem::tile_m>(tile.first_row, problem.m);
  tile.columns = min(problem.tile_n, problem.n - tile.first_column);

  alignas(64) typename Problem::Accumulator sums[Problem::accumulators]
                                                [Problem::tile_m * Problem::most_columns];
  CK_NO_UNROLL
  for (int which = 0; which < Problem::accumulators; ++which) {
    for (int i = 0; i < tile.rows * problem.tile_n; ++i) sums[which][i] = 0;
    Product<Problem>(problem, tile, which).add_to(sums[which]);
  }
  finish(problem, tile, sums);
}

}  // namespace ck
