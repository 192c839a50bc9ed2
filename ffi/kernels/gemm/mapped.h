// A matrix that the epilogue reaches through index maps: a slice of the product, a table that every
// head shares, or rows that are looked up.
//
// A map says whether a row or a column of the product is `inside` it, and gives its `index` in the
// stored matrix. Each aligned `run` of columns is outside, or covers consecutive elements from an
// aligned one on, `repeat` times each. `_plan/gemm/views.py` generates the maps.

#pragma once

#include "kernels/gemm/matrix.h"

namespace ck {

struct Unmapped {
  static constexpr int repeat = 1;

  static CK_DEVICE bool inside(i64) { return true; }
  static CK_DEVICE i64 index(i64 position) { return position; }
};

// The map to the rows of operand K that the epilogue's own arithmetic chooses.
template <class Problem, int K>
struct GatheredRows {
  const Problem* problem;
  i64 batch;

  static CK_DEVICE bool inside(i64) { return true; }
  CK_DEVICE i64 index(i64 row) const { return problem->gathered_row(Index<K>{}, batch, row); }
};

// A row map's result for one row, kept so that it is not looked up again.
struct KnownRow {
  bool is_inside;
  i64 stored_row;

  CK_DEVICE bool inside(i64) const { return is_inside; }
  CK_DEVICE i64 index(i64) const { return stored_row; }
};

template <class Stored, class Rows, class Columns>
struct Mapped {
  using Element = typename Stored::Element;
  static constexpr bool per_row = Stored::per_row || !is_same<Rows, Unmapped>;
  static constexpr bool per_column = Stored::per_column || !is_same<Columns, Unmapped>;

  Stored stored;
  Rows rows;

  // For several reads of `row`, which then look it up only once.
  CK_DEVICE Mapped<Stored, KnownRow, Columns> at_row(i64 row) const {
    return {stored, {Rows::inside(row), rows.index(row)}};
  }

  // For a prefetch. A position outside the maps stands for the first element.
  CK_DEVICE i64 index(i64 row, i64 column) const {
    if (!Rows::inside(row) || !Columns::inside(column)) return stored.index(0, 0);
    return stored.index(rows.index(row), Columns::index(column));
  }
  CK_DEVICE auto address(i64 index) const { return stored.address(index); }
};

// The maps of any matrix.
template <class Matrix>
struct MapsOf {
  using Rows = Unmapped;
  using Columns = Unmapped;
};
template <class Stored, class RowMap, class ColumnMap>
struct MapsOf<Mapped<Stored, RowMap, ColumnMap>> {
  using Rows = RowMap;
  using Columns = ColumnMap;
};

template <class Matrix>
constexpr bool maps_columns = !is_same<typename MapsOf<Matrix>::Columns, Unmapped>;
template <class Matrix>
constexpr bool is_mapped = false;
template <class Stored, class Rows, class Columns>
constexpr bool is_mapped<Mapped<Stored, Rows, Columns>> = true;

// The N values from `column` on, which is a multiple of N. Those from `count` on, and those outside
// the maps, are zeros. A map of the columns knows where they end, so any positive count serves it.
template <int N, class Matrix>
CK_DEVICE auto read_run(const Matrix& matrix, i64 row, i64 column, int count = N) {
  if constexpr (!is_mapped<Matrix>) {
    return matrix.template read<N>(matrix.index(row, column), count);
  } else {
    using Columns = typename MapsOf<Matrix>::Columns;
    const auto& stored = matrix.stored;
    if (!matrix.rows.inside(row)) count = 0;
    const i64 line = stored.index(count > 0 ? matrix.rows.index(row) : 0, 0);
    if constexpr (!maps_columns<Matrix>) {
      return stored.template read<N>(line + (stored.per_column ? column : 0), count);
    } else {
      constexpr int run = min(N, Columns::run), width = max(run / Columns::repeat, 1);
      Vec<typename Matrix::Element, N> values;
      CK_UNROLL
      for (int first = 0; first < N; first += run) {
        const bool exists = count > 0 && Columns::inside(column + first);
        const auto loaded =
            stored.template read<width>(line + Columns::index(column + first), exists ? width : 0);
        CK_UNROLL
        for (int i = 0; i < run; ++i) values[first + i] = loaded[i / Columns::repeat];
      }
      return values;
    }
  }
}

// Stores the first `count` of `values`, but for those outside the maps.
template <class Stored, class Rows, class Columns, class T, int N>
CK_DEVICE void write_run(const Mapped<Stored, Rows, Columns>& matrix, i64 row, i64 column,
                         const Vec<T, N>& values, int count) {
  if (count <= 0 || !Rows::inside(row)) return;
  const i64 line = matrix.stored.index(Rows::index(row), 0);
  if constexpr (is_same<Columns, Unmapped>) {
    matrix.stored.write(line + column, values, count);
  } else {
    constexpr int run = min(N, Columns::run);
    const auto runs = split<N / run>(values);
    CK_UNROLL
    for (int i = 0; i < N / run; ++i) {
      const i64 first = column + i * run;
      if (Columns::inside(first)) matrix.stored.write(line + Columns::index(first), runs[i]);
    }
  }
}

}  // namespace ck
