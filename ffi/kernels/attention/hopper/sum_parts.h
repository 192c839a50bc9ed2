// Adds up a gradient whose pass was split among blocks. The parts' axis follows the batch.

#pragma once

#include "kernels/gemm/matrix.h"

namespace ck::hopper::attention {

// A thread for every four values of the total.
template <class Problem>
CK_DEVICE void sum_parts(const Problem& problem) {
  await_previous_kernel();
  const i64 at = 4 * (i64(block_index()) * Problem::threads + thread_index());
  if (at >= problem.size) return;
  const f32* first =
      problem.parts + at + at / Problem::part_size * Problem::part_size * (Problem::splits - 1);
  Vec<f32, 4> sums = {};
  for (i64 part = 0; part < Problem::splits; ++part) {
    add_to(sums, load_vec_once<4>(first + part * Problem::part_size));
  }
  store_vec(problem.total + at, convert<typename Problem::Total>(sums));
}

}  // namespace ck::hopper::attention
