// Copies an operand into a form that the main loop can read: rows that begin at multiples of 16
// bytes, K along the rows if the type has 8 bits, and the type that is multiplied.
//
// The problem has `matrices` of `rows` x `columns` in one `layer` of `from`, read `width` values at
// a time, and their copies at `to`, whose rows are `pitch` values apart. Nothing reads the padding.
// If it has `row_numbers`, those say which of its `stored_rows` each row is.

#pragma once

#include "kernels/gemm/matrix.h"

namespace ck::hopper {

template <class Problem, class = void>
constexpr bool picks_rows = false;
template <class Problem>
constexpr bool picks_rows<Problem, decltype(void(Problem::stored_rows))> = true;

template <class Problem>
CK_DEVICE i64 source_row(const Problem& problem, i64 row) {
  if constexpr (picks_rows<Problem>) {
    return layer_at(problem.row_numbers + min(row, problem.rows - 1), problem.stored_rows);
  } else {
    return row;
  }
}

// A thread moves a patch whose copy is whole 16-byte vectors.
template <class Problem>
CK_DEVICE void repack(const Problem& problem) {
  using From = typename Problem::From;
  using To = typename Problem::To;
  constexpr int vector = 16 / sizeof(To);
  constexpr int height = Problem::transposes ? vector : 1;
  constexpr int breadth = Problem::transposes ? 8 : vector;
  // Patches above one another go to adjacent lanes, whose transposed stores then fill sectors.
  constexpr int stack = Problem::transposes ? 4 : 1;

  const i64 patch = i64(block_index()) * Problem::threads + thread_index();
  const i64 across = ceil_div(problem.columns, breadth);
  const i64 down = ceil_div(problem.rows, height * stack);
  const i64 line = patch / stack / across, matrix = line / down;
  const i64 row = (line % down * stack + patch % stack) * height;
  const i64 column = patch / stack % across * breadth;
  await_previous_kernel();
  if (matrix >= problem.matrices || row >= problem.rows) return;

  const i64 in_stack = problem.layer() * problem.matrices + matrix;
  const i64 offset = problem.offset + in_stack * problem.matrix_stride;
  const Matrix<const From, Problem::width, true, true> source{problem.from, offset,
                                                              problem.row_stride};
  const int count = count_before<breadth>(column, problem.columns);
  Vec<To, breadth> lines[height];
  CK_UNROLL
  for (int r = 0; r < height; ++r) {
    lines[r] = convert_run<To, breadth>(source.template read<breadth>(
        source.index(source_row(problem, row + r), column), row + r < problem.rows ? count : 0));
  }

  CK_UNROLL
  for (int v = 0; v < height * breadth / vector; ++v) {
    Vec<To, vector> values;
    CK_UNROLL
    for (int i = 0; i < vector; ++i) values[i] = Problem::transposes ? lines[i][v] : lines[0][i];
    const i64 target = Problem::transposes
                           ? (matrix * problem.columns + column + v) * problem.pitch + row
                           : (matrix * problem.rows + row) * problem.pitch + column;
    if (column + v < problem.columns) store_vec(problem.to + target, values);
  }
}

}  // namespace ck::hopper
