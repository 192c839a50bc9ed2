// What every attention kernel does to its products q k: the score function and its derivative, the
// mask and dropout. `_plan/attention/members.py` generates the members of `Problem` used here.
//
// A row is a query and a column is a key, however a kernel holds them. All methods take a run of N
// columns of one row, from a multiple of N on. N may be 1, and the run may lie beyond either edge.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/mapped.h"

namespace ck {

// The output of a query whose scores are all -inf, and the factor on its sums.
template <class Problem, class T>
CK_DEVICE T output_if_empty() {
  return Problem::nan_if_empty ? T(bit_cast<f32>(u32{portable::f32_nan})) : T(0);
}

// A run of an array that a function closes over.
template <int N, class Matrix>
CK_DEVICE auto read_captured(const Matrix& matrix, int row, int column, int m, int n) {
  return read_run<N>(matrix, min(row, m - 1), column, Matrix::per_column ? n - column : N);
}

// Which keys the queries of one head see.
template <class Problem>
class Visibility {
 public:
  CK_DEVICE Visibility(const Problem& problem, i64 batch)
      : m_(problem.m), n_(problem.n), mask_(problem.mask(batch)) {}

  // Calls `use(i, is_visible)` for each of the N columns. Nothing beyond the edges is visible.
  template <int N, class Use>
  CK_DEVICE void for_run(int row, int column, const Use& use) const {
    const int end = row >= m_ ? 0 : Problem::is_causal ? min(n_, row + 1) : n_;
    if constexpr (Problem::has_mask) {
      mask_.template for_run<N>(row, column,
                                [&](int i, bool sees) { use(i, sees & (column + i < end)); });
    } else {
      CK_UNROLL
      for (int i = 0; i < N; ++i) use(i, column + i < end);
    }
  }

 private:
  int m_, n_;
  typename Problem::Mask mask_;
};

// Make one for each head, outside the loop over tiles: it finds the captured arrays, and loads
// those that are scalars to that head.
template <class Problem>
class Scores {
  using T = typename Problem::Accumulator;

 public:
  CK_DEVICE Scores(const Problem& problem, i64 batch)
      : scale_(problem.scale),
        score_(problem.score(batch)),
        visibility_(problem, batch),
        dropout_(problem.dropout(batch)) {}

  // The scores of unscaled products. Without `Problem::has_score` that is `scale * products`, which
  // a kernel may fold into its exponentials. With it, a score may be anything, infinite too: take
  // the row's maximum off before multiplying by log2(e).
  template <int N>
  CK_DEVICE Vec<T, N> score(int row, int column, const Vec<T, N>& products) const {
    Vec<T, N> scores = scaled(products);
    if constexpr (Problem::has_score) {
      score_.template for_run<N>(row, column, scaled(products), Vec<T, N>{},
                                 [&](int i, T value, auto...) { scores[i] = value; });
    }
    return scores;
  }

  // In a backward: the cotangents of the scaled products, from those of the scores. The gradients
  // of q and k still lack a factor of `scale`. The compiler shares its work with `score`. A slope
  // may be NaN where the key is not visible, so `hide` the result.
  template <int N>
  CK_DEVICE Vec<T, N> pull_back(int row, int column, const Vec<T, N>& products,
                                Vec<T, N> cotangents) const {
    if constexpr (Problem::has_score) {
      for_gradients(row, column, products, cotangents,
                    [&](int i, T d_products) { cotangents[i] = d_products; });
    }
    return cotangents;
  }

  // Calls `use(i, results...)` with all the score program's results but the score.
  template <int N, class Use>
  CK_DEVICE void for_gradients(int row, int column, const Vec<T, N>& products,
                               const Vec<T, N> cotangents, const Use& use) const {
    score_.template for_run<N>(row, column, scaled(products), cotangents,
                               [&](int i, T, auto... results) { use(i, results...); });
  }

  // `values`, with `fill` where the key is not visible. Only a partial tile needs this.
  template <int N>
  CK_DEVICE Vec<T, N> hide(int row, int column, Vec<T, N> values, T fill) const {
    visibility_.template for_run<N>(row, column,
                                    [&](int i, bool sees) { values[i] = sees ? values[i] : fill; });
    return values;
  }

  // `values`, with 0 where dropout drops. They still lack a factor of `dropout_scale`.
  template <int N>
  CK_DEVICE Vec<T, N> drop(int row, int column, Vec<T, N> values) const {
    if constexpr (Problem::has_dropout) {
      dropout_.template for_run<N>(row, column,
                                   [&](int i, bool keeps) { values[i] = keeps ? values[i] : 0; });
    }
    return values;
  }

 private:
  template <int N>
  CK_DEVICE Vec<T, N> scaled(Vec<T, N> products) const {
    CK_UNROLL
    for (int i = 0; i < N; ++i) products[i] *= scale_;
    return products;
  }

  T scale_;
  typename Problem::Score score_;
  Visibility<Problem> visibility_;
  typename Problem::Dropout dropout_;
};

}  // namespace ck
