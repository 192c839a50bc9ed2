// The GEMM on the CPU, made for a few rows: a task reads its columns of `b` once, for up to
// `tile_m` rows. It takes all of K, so no result depends on the number of threads.

#pragma once

#include "cpu/gemm_panels.h"
#include "cpu/kernel.h"
#include "kernels/gemm/epilogue.h"

namespace ck {
namespace cpu_gemm {

// A task's part of the results.
struct Tile {
  i64 batch, first_row, first_column;
  int rows, columns;
  int row_stride;  // of its sums
};

// Multiplies a line that runs along K, from `k` on, by the scales of line `index` of its matrix.
template <int block, bool k_is_row, class T, class Scales>
CK_DEVICE void scale_along_k(Line<T>& line, const Scales& scales, i64 index, i64 k, int count) {
  constexpr int span = min(block & -block, panel_length);
  for (int first = 0; first < count; first += span) {
    const i64 at = (k + first) / block;
    const T scale =
        convert<T>(*scales.address(k_is_row ? scales.index(at, index) : scales.index(index, at)));
    for (int i = first; i < min(first + span, count); ++i) line.values[i] *= scale;
  }
}

// The products of one tile with one matrix `b`.
template <class Problem>
class Product {
  using T = typename Problem::Accumulator;
  using B = typename Problem::B;

 public:
  CK_DEVICE Product(const Problem& problem, const Tile& tile, int which)
      : problem_(problem), tile_(tile), which_(which), b_(problem.b(tile.batch, which)) {}

  CK_DEVICE void add_to(T* sums) {
    for (i64 k = 0; k < problem_.k; k += panel_length) {
      const int depth = count_before<panel_length>(k, problem_.k);
      widen_a(k, depth);
      if constexpr (Problem::transpose_b) {
        add_columns(k, depth, sums);
      } else {
        add_rows(k, depth, sums);
      }
    }
  }

 private:
  CK_DEVICE void widen_a(i64 k, int depth) {
    constexpr bool transposed = Problem::transpose_a;
    const auto a = problem_.a(tile_.batch);
    for (int i = 0; i < tile_.rows; ++i) {
      const i64 row = tile_.first_row + i;
      widen<typename Problem::AFactor>(a_[i], a, transposed ? a.index(k, row) : a.index(row, k),
                                       depth, transposed ? a.row_stride : 1);
      if constexpr (Problem::a_scale_block != 0) {
        scale_along_k<Problem::a_scale_block, transposed>(a_[i], problem_.a_scale(tile_.batch), row,
                                                          k, depth);
      }
    }
  }

  // `b` is stored (K, N).
  CK_DEVICE void add_rows(i64 first_k, int depth, T* sums) {
    for (int k = 0; k < depth; k += panel_lines) {
      for (int column = 0; column < tile_.columns; column += panel_length) {
        const int count = count_before<panel_length>(column, tile_.columns);
        const int lines = count_before<panel_lines>(k, depth);
        fill_panel(first_k + k, tile_.first_column + column, lines, count);
        if constexpr (Problem::b_scale_block != 0) {
          scale_along_n(first_k + k, tile_.first_column + column, lines, count);
        }
        for_each_row(count, [&](int row) {
          add_lines(panel_, count, a_[row].values + k, sums + row * tile_.row_stride + column);
        });
      }
    }
  }

  // `b` is stored (N, K).
  CK_DEVICE void add_columns(i64 k, int depth, T* sums) {
    for (int column = 0; column < tile_.columns; column += panel_lines) {
      const int lines = count_before<panel_lines>(column, tile_.columns);
      fill_panel(tile_.first_column + column, k, lines, depth);
      if constexpr (Problem::b_scale_block != 0) {
        for (int i = 0; i < lines; ++i) {
          scale_along_k<Problem::b_scale_block, false>(panel_[i],
                                                       problem_.b_scale(tile_.batch, which_),
                                                       tile_.first_column + column + i, k, depth);
        }
      }
      for_each_row(depth, [&](int row) {
        add_dots(panel_, depth, a_[row].values, sums + row * tile_.row_stride + column);
      });
    }
  }

  CK_DEVICE void fill_panel(i64 stored_row, i64 stored_column, int lines, int count) {
    start_ = b_.index(stored_row, stored_column);
    for (int i = 0; i < lines; ++i) {
      widen<typename Problem::BFactor>(panel_[i], b_, start_ + i * b_.row_stride, count);
    }
    for (int i = lines; i < panel_lines; ++i) panel_[i] = {};
  }

  // Pieces of rows are too short for the hardware's prefetcher. The panel that follows this one
  // along K is requested a share at a time, so that it arrives while the rows are multiplied.
  template <class Body>
  CK_DEVICE void for_each_row(int count, Body multiply) {
    constexpr int per_cache_line = 512 / bits_of<typename B::Element>;
    const i64 next = start_ + (Problem::transpose_b ? panel_length : panel_lines * b_.row_stride);
    for (int row = 0, line = 0; row < tile_.rows; ++row) {
      for (; line * tile_.rows < (row + 1) * panel_lines; ++line) {
        for (int i = 0; i < count; i += per_cache_line) {
          prefetch_l2(b_.address(next + line * b_.row_stride + i));
        }
      }
      multiply(row);
    }
  }

  // A panel lies within one block of K.
  CK_DEVICE void scale_along_n(i64 k, i64 column, int lines, int count) {
    const auto matrix = problem_.b_scale(tile_.batch, which_);
    Line<T> scales;
    widen<T>(scales, matrix, matrix.index(k / Problem::b_scale_block, column), count,
             matrix.per_column);
    for (int i = 0; i < lines; ++i) {
      for (int j = 0; j < count; ++j) panel_[i].values[j] *= scales.values[j];
    }
  }

  const Problem& problem_;
  const Tile tile_;
  const int which_;
  const B b_;
  i64 start_;  // of the panel in `b`
  Line<T> a_[Problem::tile_m];
  Line<T> panel_[panel_lines];
};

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
        products[which] = load_vec<granule>(sums[which] + i * tile.row_stride + first);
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
  tile.row_stride = problem.tile_n;

  alignas(64) typename Problem::Accumulator sums[Problem::accumulators]
                                                [Problem::tile_m * Problem::most_columns];
  CK_NO_UNROLL
  for (int which = 0; which < Problem::accumulators; ++which) {
    for (int i = 0; i < tile.rows * tile.row_stride; ++i) sums[which][i] = 0;
    Product<Problem>(problem, tile, which).add_to(sums[which]);
  }
  finish(problem, tile, sums);
}

}  // namespace ck
