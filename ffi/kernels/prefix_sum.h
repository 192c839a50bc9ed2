// A prefix sum over the threads of a block.

#pragma once

#include "arch/device.h"

namespace ck {

// Sums of a value over the threads before this one, and over all.
struct PrefixSum {
  i64 earlier, all;
};

#if !defined(CK_CPU)

// The whole block must call it.
template <int threads>
CK_DEVICE PrefixSum block_prefix_sum(i64 x) {
  constexpr int waves = threads / wave_size;
  const int lane = lane_index(), wave = thread_index() / u32{wave_size};
  i64 in_wave = x;
  CK_UNROLL
  for (int distance = 1; distance < wave_size; distance *= 2) {
    const i64 earlier = shuffle(in_wave, max(lane - distance, 0));
    if (lane >= distance) in_wave += earlier;
  }

  auto& totals = shared<Vec<i64, waves>>();
  if (lane == wave_size - 1) store(&totals[wave], in_wave);
  sync_block();
  const auto of_waves = load(&totals);
  sync_block();
  PrefixSum sum = {in_wave - x, 0};
  CK_UNROLL
  for (int i = 0; i < waves; ++i) {
    sum.earlier += i < wave ? of_waves[i] : 0;
    sum.all += of_waves[i];
  }
  return sum;
}

#endif

}  // namespace ck
