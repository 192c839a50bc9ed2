// How a grouped GEMM's main loop reads the table of its work, on a GPU or on the CPU.

#pragma once

#include "arch/buffer.h"
#include "arch/device.h"

namespace ck {

// The axis that the groups of a grouped GEMM divide among them. Along K, they are the last axis of
// the batch. A tile of theirs may have no steps, and along M also no rows.
enum class Ragged { none, m, k };

template <class Problem, class = void>
constexpr Ragged ragged_axis = Ragged::none;
template <class Problem>
constexpr Ragged ragged_axis<Problem, decltype(void(Problem::ragged))> = Problem::ragged;

// How many rows of tiles a product has. If M is ragged, some of them may be idle.
template <class Problem>
CK_DEVICE i64 row_tiles(const Problem& problem) {
  if constexpr (ragged_axis<Problem> == Ragged::m) {
    return problem.table_rows;
  } else {
    return ceil_div(problem.m, Problem::tile_m);
  }
}

// An entry of the table that `groups.h` writes: one row of tiles of a ragged M, or else a group's
// range of K. The entries that M does not need come last, and are all 0.
struct alignas(16) GroupSpan {
  int group, begin, end;
  int has_product;  // the rows after the last group have none
};

// A whole wave reads the same entry. AMD's buffer loads need what follows from it in scalar
// registers.
CK_DEVICE GroupSpan span_at(const i32* table, i64 index) {
  auto words = load_vec<4>(table + 4 * index);
  if constexpr (is_amd) {
    for (int i = 0; i < 4; ++i) words[i] = wave_uniform(words[i]);
  }
  return bit_cast<GroupSpan>(words);
}

}  // namespace ck
