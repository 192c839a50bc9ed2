// What the backward knows of each query, in the form that costs a score the fewest instructions.
// `prepare_backward` stores it as (batch, head, statistic, query), in rows that TMA can read.

#pragma once

#include "arch/hopper/arithmetic.h"
#include "kernels/attention/hopper/softmax.h"

namespace ck::hopper::attention {

// A probability is 2 to the power of `(score - origin) * log2(e) - offset`.
template <class Problem>
struct Statistics {
  enum Kind { delta_kind, offset_kind, origin_kind, count };

  f32 values[count];

  // Without a score function a moderate maximum goes into the offset, and one FMA gives the power.
  static CK_DEVICE Statistics from(f32 maximum, f32 log_sum, f32 delta) {
    if (Problem::has_score || is_large_offset(maximum * math::log2_e<f32>)) {
      return {{delta, log_sum * math::log2_e<f32>, maximum}};
    }
    return {{delta, (maximum + log_sum) * math::log2_e<f32>, 0}};
  }

  static CK_DEVICE i64 place(u32 flat_head, int kind, int query) {
    return (i64(flat_head) * count + kind) * Problem::padded_queries + query;
  }

  CK_DEVICE f32 delta() const { return values[delta_kind]; }
  CK_DEVICE f32 origin() const { return values[origin_kind]; }

  // The score is rounded before the subtraction, as the maximum was, or the largest would keep its
  // rounding error.
  CK_DEVICE f32 from_origin(f32 score) const { return subtract_unfused(score, origin()); }

  // `scale * distance` is the score's distance from the origin.
  CK_DEVICE f32 probability(f32 distance, f32 scale) const {
    return native::exp2(native::fma(distance, scale * math::log2_e<f32>, -values[offset_kind]));
  }
};

// The statistics of a step's queries in shared memory, one row for each kind.
template <class Problem>
struct StreamedStatistics {
  using Own = Statistics<Problem>;
  static constexpr int queries = Problem::step_rows;
  static_assert(queries <= 4 * wave_size);

  const f32* rows;

  // For the query of the lane's sum `i`. Neighbouring sums share a load.
  CK_DEVICE Own operator()(int i) const {
    const f32* pair = rows + first_column_of_lane() + Sums<queries>::column(i - i % 2);
    Own own;
    CK_UNROLL
    for (int kind = 0; kind < Own::count; ++kind) {
      own.values[kind] = load_vec<2>(pair + kind * queries)[i % 2];
    }
    return own;
  }

  CK_DEVICE bool has_origins() const {
    const auto four =
        load_vec<4>(rows + Own::origin_kind * queries + min(4 * lane_index(), queries - 4));
    return any_lane((four[0] != 0) | (four[1] != 0) | (four[2] != 0) | (four[3] != 0));
  }
};

}  // namespace ck::hopper::attention
