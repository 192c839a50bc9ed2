// The main loops of the CPU's GEMM, one for each layout of `b`.

#pragma once

#include "cpu/gemm_scales.h"

namespace ck::cpu_gemm {

constexpr int granule = 16;  // columns whose sums lie side by side

// A task's part of the results.
struct Tile {
  i64 batch, first_row, first_column;
  int rows, columns;
  i64 row_tile;  // numbers the rows of tiles
  i64 k_begin = 0, k_end = 0;
  int group = 0;  // whose `b` it multiplies by, if M is ragged

  // Where a sum is kept. The rows of a granule adjoin, in the order in which they are visited.
  CK_DEVICE i64 place(i64 row, u64 column) const {
    return (column / granule * rows + row) * granule + column % granule;
  }
};

// The products of one tile with one matrix `b`.
template <class Problem>
class Product {
  using T = typename Problem::Accumulator;
  using Maps = Factors<Problem>;
  using B = typename Maps::B;
  using AFactor = typename Problem::AFactor;
  // With `scales_first`, values are rounded only after they are scaled.
  using BCast = Conditional<Problem::scales_first, T, typename Problem::BFactor>;
  static constexpr int lanes = simd::lanes<T>;
  static constexpr int line_length = 8192 / sizeof(T);  // how much of K is taken at a time
  using Scales = Conditional<Problem::b_scale_block == 0, Unscaled,
                             Conditional<B::k_major, StripScales<Problem, line_length, line_length>,
                                         StripScales<Problem, Problem::most_columns, granule>>>;

 public:
  CK_DEVICE Product(const Problem& problem, const Tile& tile, int which)
      : maps_{problem, tile.batch, tile.group},
        tile_(tile),
        b_(maps_.b(which)),
        scales_(maps_, which) {}

  CK_DEVICE void add_to(T* sums) {
    for (i64 k = tile_.k_begin; k < tile_.k_end; k += line_length) {
      const int depth = count_before<line_length>(k, tile_.k_end);
      for (int row = 0; row < tile_.rows; ++row) read_a(row, k, depth);
      if constexpr (Maps::B::k_major) {
        add_columns(k, depth, sums);
      } else {
        add_rows(k, depth, sums);
      }
    }
  }

 private:
  // The longest steps along K that cross neither a line nor a block of scales.
  static constexpr int span(int block) {
    return block ? min(block & -block, line_length) : line_length;
  }

  // Ends the line with zeros, up to a whole granule.
  CK_DEVICE void read_a(int row, i64 k, int depth) {
    const i64 own = tile_.first_row + row;
    T* line = a_[row];
    const auto a = maps_.a();
    if constexpr (Maps::A::k_major) {
      widen<AFactor>(line, a.matrix(), a.index(own, k), depth, 1);
    } else {
      for (int i = 0; i < depth; ++i) {
        line[i] = value_at<T, AFactor>(a.matrix(), a.index(own, k + i));
      }
    }
    for (int i = depth; i % granule != 0; ++i) line[i] = 0;
    if constexpr (constexpr int block = Problem::a_scale_block; block != 0) {
      const auto scales = maps_.a_scales();
      for (int first = 0; first < depth; first += span(block)) {
        const T scale = value_at<T>(scales.matrix(), scales.index(own, (k + first) / block));
        for (int i = first; i < min(first + span(block), depth); ++i) line[i] *= scale;
      }
    }
  }

  // `b` is stored (K, N).
  CK_DEVICE void add_rows(i64 first_k, int depth, T* sums) {
    for (int k = 0; k < depth; k += panel_rows) {
      const Strip<B> strip(b_, first_k + k, tile_.first_column, depth - k, tile_.columns);
      scales_.cover(first_k + k, strip.height, tile_.first_column, strip.width);
      add_strip(strip, k, sums);
    }
  }

  // Each panel stays in registers while every line of `a`, from `k` on, is multiplied by it.
  CK_DEVICE void add_strip(const Strip<B> strip, int k, T* sums) const {
    constexpr int vectors = granule / lanes;
    const int rows = tile_.rows;
    const auto multiply = [&](const Panel<T, vectors>& panel, i64) {
      CK_NO_UNROLL
      for (int row = 0; row < rows; ++row, sums += granule) {
        const T* a = a_[row] + k;
        simd::Vector<T> pending[vectors];  // an earlier store would reload `a`
        CK_UNROLL
        for (int i = 0; i < vectors; ++i) {
          auto products = a[0] * panel.at[0][i];
          CK_UNROLL
          for (int j = 1; j < panel_rows; ++j) products += a[j] * panel.at[j][i];
          pending[i] = simd::load<T>(sums + i * lanes) + products;
        }
        CK_UNROLL
        for (int i = 0; i < vectors; ++i) simd::store(sums + i * lanes, pending[i]);
      }
    };
    strip.template for_each_panel<T, BCast, vectors, true>(scales_, multiply);
  }

  // `b` is stored (N, K).
  CK_DEVICE void add_columns(i64 k, int depth, T* sums) {
    for (int column = 0; column < tile_.columns; column += panel_rows) {
      const Strip<B> strip(b_, tile_.first_column + column, k, tile_.columns - column, depth);
      scales_.cover(tile_.first_column + column, strip.height, k, depth);
      int row = 0;
      for (; row + 2 <= tile_.rows; row += 2) add_dots<2>(strip, row, column, sums);
      if (row < tile_.rows) add_dots<1>(strip, row, column, sums);
    }
  }

  // Adds the dot products of `rows` lines of `a` with one strip of `b`.
  template <int rows>
  CK_DEVICE void add_dots(const Strip<B> strip, int row, int column, T* sums) const {
    simd::Vector<T> dots[rows][panel_rows] = {};
    const auto multiply = [&](const Panel<T, 1>& panel, i64 k) {
      CK_UNROLL
      for (int i = 0; i < rows; ++i) {
        const auto a = simd::load<T>(a_[row + i] + k);
        CK_UNROLL
        for (int j = 0; j < panel_rows; ++j) dots[i][j] += a * panel.at[j][0];
      }
    };
    // Pairs of rows keep the core so busy that prefetching slows them.
    strip.template for_each_panel<T, BCast, 1, rows == 1>(scales_, multiply);
    CK_UNROLL
    for (int i = 0; i < rows; ++i) {
      CK_UNROLL
      for (int j = 0; j < panel_rows; ++j) {
        sums[tile_.place(row + i, column + j)] += simd::total<T>(dots[i][j]);
      }
    }
  }

  const Maps maps_;
  const Tile tile_;
  const B b_;
  Scales scales_;
  // Lines of `a`. The gap keeps the same place in each from falling into one set of the cache.
  alignas(64) T a_[Problem::tile_m][line_length + granule];
};

}  // namespace ck::cpu_gemm
