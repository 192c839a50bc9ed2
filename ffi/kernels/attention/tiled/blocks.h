// Which lines a block owns, and the arithmetic of the softmax that all passes share.

#pragma once

#include "kernels/attention/scores.h"
#include "kernels/attention/tiled/wave_rows.h"
#include "kernels/attention/tiles.h"
#include "kernels/gemm/scheduler.h"

namespace ck {

struct Owner {
  u32 batch;
  int tile;
};

// The tiles of one head are neighbours, so that they find its other lines in the cache. Under a
// causal mask the last queries and the first keys have the most work, and start first.
template <class Problem>
CK_DEVICE Owner block_owner(u32 tiles, bool owns_keys) {
  const u32 block = spread_over_chiplets<Problem::chiplets>(block_index(), block_count());
  return {block / tiles, int(owns_keys ? block % tiles : tiles - 1 - block % tiles)};
}

// Probabilities are multiplied by 2 to this power before they are rounded. In float16 those of a
// long sequence would be subnormal, which gfx90a's matrix unit reads as 0.
template <class Problem>
constexpr int weight_exponent = is_same<typename Problem::Element, f16> ? 14 : 0;

// `score - maximum`. A compiler would otherwise fuse the score's last product into the subtraction,
// and leave the largest score its rounding error, which may be enough to overflow.
template <class T>
CK_DEVICE T minus_maximum(T score, T maximum) {
  return (score > maximum ? maximum : score) - maximum;
}

}  // namespace ck
