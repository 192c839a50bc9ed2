// One band of a wave's sums, on their way from the lanes that summed them to those that store them.

#pragma once

#include "kernels/conv/patch/patch.h"

namespace ck::conv {

template <class Problem>
class alignas(16) Slab {
  using T = typename Problem::Accumulator;
  static constexpr u32 run = Problem::store_run, stride = Problem::slab_stride;

 public:
  static constexpr int chunk = min(run, 4u);

  // Some of one chunk's sums.
  template <int N>
  CK_DEVICE void write(u32 row, u32 column, const Vec<T, N>& sums) {
    store_vec(at(row, column), sums);
  }

  CK_DEVICE Vec<T, run> read(u32 row, u32 column) {
    Vec<Vec<T, chunk>, run / chunk> chunks;
    CK_UNROLL
    for (u32 i = 0; i < run / chunk; ++i) chunks[i] = load_vec<chunk>(at(row, column + i * chunk));
    return join(chunks);
  }

 private:
  // Eight readers of two chunks each would meet in the banks, so four of them have theirs swapped.
  CK_DEVICE T* at(u32 row, u32 column) {
    const u32 reader = row * (Slice<Problem>::columns / run) + column / run;
    return sums_ + row * stride + (run > chunk ? column ^ (reader & chunk) : column);
  }

  T sums_[Problem::Unit::rows * stride];
};

}  // namespace ck::conv
