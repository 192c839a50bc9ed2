// What the backward knows of each query, in the form that costs a score the fewest instructions.
// `prepare_backward` stores it as (batch, head, statistic, query), in rows that TMA can read.

#pragma once

#include "arch/device.h"

namespace ck::hopper::attention {

using math::detail::log2_e;

template <class Problem>
struct Statistics {
  // Only a score function can make the maximum so large that it must stay apart from the sum.
  static constexpr int count = Problem::has_score ? 3 : 2;

  f32 values[count];

  static CK_DEVICE Statistics from(f32 maximum, f32 log_sum, f32 delta) {
    if constexpr (Problem::has_score) {
      return {{delta, log_sum * log2_e, maximum}};
    } else {
      return {{delta, (maximum + log_sum) * log2_e}};
    }
  }

  static CK_DEVICE i64 place(u32 flat_head, int statistic, int query) {
    return (i64(flat_head) * count + statistic) * Problem::padded_queries + query;
  }

  CK_DEVICE f32 delta() const { return values[0]; }

  CK_DEVICE f32 probability(f32 score, f32 scale) const {
    if constexpr (Problem::has_score) score -= values[2];
    return native::exp2(native::fma(score, scale * log2_e, -values[1]));
  }
};

}  // namespace ck::hopper::attention
