// When a wave does what in an interleaved step, counted in the products that it has issued.
//
//   products  |---------------------------------------------------------------|
//                 ^ barrier    moves of the loaders     ^ barrier    reads of fragments
//
// The matrix unit works on while a wave issues a few other instructions, so those are spread out.

#pragma once

#include "arch/types.h"

namespace ck {

template <class Fragments, int moves>
struct Timeline {
  static constexpr int products = Fragments::products, reads = Fragments::reads;

  // Each barrier waits for the accesses before it, so it leaves them time to finish.
  static constexpr int first_barrier = products / 12;
  static constexpr int last_move = products * 9 / 16;
  static constexpr int second_barrier = products * 5 / 8;

  // When move `n`, or read `n`, is issued. For an `n` of -1, each gives the barrier before them.
  static constexpr int move(int n) {
    return first_barrier + (n + 1) * (last_move - first_barrier) / moves;
  }

  static constexpr int read(int n) {
    if (n < 0) return second_barrier;
    return max(second_barrier + n * (products - second_barrier) / reads,
               Fragments::products_before(n));
  }

  static_assert(Fragments::products_before(reads - 1) == products);
};

}  // namespace ck
