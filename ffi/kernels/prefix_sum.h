// Prefix sums over the lanes of a wave, and over the threads of a block.

#pragma once

#include "arch/device.h"

namespace ck {

// Sums of a value over the threads before this one, and over all.
struct PrefixSum {
  i64 earlier, all;
};

#if !defined(CK_CPU)

// The sum of `x` over the lanes up to this one, itself included. The whole wave must call it.
template <class T>
CK_DEVICE T wave_prefix_sum(T x) {
  const int lane = lane_index();
  CK_UNROLL
  for (int distance = 1; distance < wave_size; distance *= 2) {
    const T earlier = shuffle(x, max(lane - distance, 0));
    if (lane >= distance) x += earlier;
  }
  return x;
}

// The whole block must call it.
template <int threads>
CK_DEVICE PrefixSum block_prefix_sum(i64 x) {
  constexpr int waves = threads / wave_size;
  const int lane = lane_index(), wave = thread_index() / u32{wave_size};
  const i64 in_wave = wave_prefix_sum(x);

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
