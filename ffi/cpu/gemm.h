// The GEMM on the CPU, made for a few rows: a task reads its columns of `b` once, for up to
// `tile_m` rows. It takes all of K, so no result depends on the number of threads.

#pragma once

#include "cpu/gemm_product.h"
#include "cpu/kernel.h"
#include "kernels/gemm/epilogue.h"

namespace ck {
namespace cpu_gemm {

template <class Problem>
CK_DEVICE Tile tile_of(const Problem& problem, i64 task) {
  const i64 tiles_m = row_tiles(problem);
  const i64 tiles_n = ceil_div(problem.n, problem.tile_n);
  Tile tile;
  tile.batch = task / tiles_m / tiles_n;
  tile.row_tile = task % tiles_m;
  tile.first_row = tile.row_tile * Problem::tile_m;
  tile.first_column = task / tiles_m % tiles_n * problem.tile_n;
  tile.rows = count_before<Problem::tile_m>(tile.first_row, problem.m);
  tile.columns = min(problem.tile_n, problem.n - tile.first_column);
  return tile;
}

// The same with its range of K. Where there are groups, their table cuts the tile down.
template <class Problem>
CK_DEVICE Tile product_tile_of(const Problem& problem, i64 task) {
  Tile tile = tile_of(problem, task);
  tile.k_end = problem.k;
  if constexpr (ragged_axis<Problem> == Ragged::m) {
    const auto span = span_at(problem.group_table, tile.batch * row_tiles(problem) + tile.row_tile);
    tile.group = span.group;
    tile.first_row = span.begin;
    tile.rows = span.end - span.begin;
    if (!span.has_product) tile.k_end = 0;
  } else if constexpr (ragged_axis<Problem> == Ragged::k) {
    const auto span = span_at(problem.group_table, tile.batch);
    tile.k_begin = span.begin;
    tile.k_end = span.end;
  }
  return tile;
}

// Runs the epilogue down each run of columns. `products_at(row, column)` counts both within the
// tile. A reduced result gets one row or one column for the tile.
template <class Problem, class Source>
CK_DEVICE void finish(const Problem& problem, const Tile& tile, const Source& products_at) {
  using Epilogue = ck::Epilogue<Problem>;
  const Epilogue epilogue(problem, tile.batch);
  typename Epilogue::template Reducers<Problem::tile_m> of_rows = {};
  for (int first = 0; first < tile.columns; first += granule) {
    const i64 column = tile.first_column + first;
    const int count = count_before<granule>(first, tile.columns);
    typename Epilogue::template Reducers<granule> of_columns = {};
    for (int i = 0; i < tile.rows; ++i) {
      const i64 row = tile.first_row + i;
      const auto outputs = epilogue.template apply<granule>(
          row, column, products_at(i, first), epilogue.template read<granule>(row, column, count));
      epilogue.template write<granule>(row, column, outputs, count);
      Epilogue::template for_each_result<Over::rows>(
          [&](auto j) { add_each(get<j.value>(of_columns), get<j.value>(outputs)); });
      Epilogue::template for_each_result<Over::columns>(
          [&](auto j) { add_all(get<j.value>(of_rows)[i], get<j.value>(outputs), count); });
    }
    Epilogue::template for_each_result<Over::rows>([&](auto j) {
      epilogue.template write_result<j.value>(tile.row_tile, column,
                                              results_of(get<j.value>(of_columns)), count);
    });
  }
  Epilogue::template for_each_result<Over::columns>([&](auto j) {
    for (int i = 0; i < tile.rows; ++i) {
      epilogue.template write_partial<j.value>(
          tile.first_row + i, tile.first_column / problem.tile_n, get<j.value>(of_rows)[i]);
    }
  });
}

}  // namespace cpu_gemm

// `tile_n` is a multiple of `granule`, and at most `most_columns`.
template <class Problem>
CK_DEVICE void gemm_task(const Problem& problem, i64 task) {
  using namespace cpu_gemm;
  const Tile tile = product_tile_of(problem, task);
  alignas(64) typename Problem::Accumulator sums[Problem::accumulators]
                                                [Problem::tile_m * Problem::most_columns];
  CK_NO_UNROLL
  for (int which = 0; which < Problem::accumulators; ++which) {
    for (int i = 0; i < tile.rows * problem.tile_n; ++i) sums[which][i] = 0;
    Product<Problem>(problem, tile, which).add_to(sums[which]);
  }
  finish(problem, tile, [&](int row, int first) {
    return Epilogue<Problem>::template collect<granule>(
        first, [&](auto length, int which, int column) {
          return load_vec<length.value>(sums[which] + tile.place(row, column));
        });
  });
}

// Runs the epilogue on stored accumulators, if it pairs columns that no one tile holds.
template <class Problem>
CK_DEVICE void finish_task(const Problem& problem, i64 task) {
  using namespace cpu_gemm;
  const Tile tile = tile_of(problem, task);
  finish(problem, tile, [&](int row, int first) {
    return Epilogue<Problem>::template collect<granule>(
        tile.first_column + first, [&](auto length, int which, i64 column) {
          return read_run<length.value>(problem.part(tile.batch, which), tile.first_row + row,
                                        column, count_before<length.value>(column, problem.n));
        });
  });
}

}  // namespace ck
