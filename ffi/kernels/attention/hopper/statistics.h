// What the backward knows of each query, in the form that costs a score the fewest instructions.
// The first launch of a backward stores it as (batch, head, statistic, query), in rows that TMA can
// read.

#pragma once

#include "arch/hopper/arithmetic.h"
#include "kernels/attention/hopper/schedule.h"
#include "kernels/attention/hopper/softmax.h"

namespace ck::hopper::attention {

// A probability is 2 to the power of `(score - origin) * log2(e) - offset`.
template <class Problem>
struct Statistics {
  enum Kind { delta_kind, offset_kind, origin_kind, count };

  f32 values[count];

  // Without a score function a moderate maximum goes into the offset, and one FMA gives the power.
  static CK_DEVICE Statistics from(f32 maximum, f32 log_sum, f32 delta) {
    if (Problem::has_score || is_large_offset(maximum * log2_e)) {
      return {{delta, log_sum * log2_e, maximum}};
    }
    return {{delta, (maximum + log_sum) * log2_e, 0}};
  }

  // Those of one query, from what the forward has saved. Four neighbouring lanes ask together.
  static CK_DEVICE Statistics find(const Problem& problem, TileOrigin query) {
    query.token = min(query.token, Problem::m - 1);
    const i64 at = i64(flat_head<Problem>(query.batch, query.head)) * Problem::m + query.token;
    const f32 maximum = load(problem.saved_maximum + at),
              log_sum = load(problem.saved_log_sum + at);
    if constexpr (Problem::finds_deltas) {
      const i64 row = (i64{query.batch} * Problem::m + query.token) * Problem::heads + query.head;
      const i64 start = row * Problem::value_dim;
      return from(maximum, log_sum, dot(problem.saved_d_out + start, problem.saved_out + start));
    } else {
      return from(maximum, log_sum, load(problem.saved_delta + at));
    }
  }

  // For the pass over the keys, by the same four lanes.
  CK_DEVICE void save(const Problem& problem, TileOrigin query) const {
    const int kind = lane_index() % 4;
    const i64 row = i64(flat_head<Problem>(query.batch, query.head)) * count + kind;
    if (kind < count) {
      const f32 value = kind == 0 ? values[0] : kind == 1 ? values[1] : values[2];
      store(problem.statistics + row * Problem::padded_queries + query.token, value);
    }
  }

  CK_DEVICE f32 delta() const { return values[delta_kind]; }
  CK_DEVICE f32 origin() const { return values[origin_kind]; }

  // The score is rounded before the subtraction, as the maximum was, or the largest would keep its
  // rounding error.
  CK_DEVICE f32 from_origin(f32 score) const { return subtract_unfused(score, origin()); }

  // `scale * distance` is the score's distance from the origin.
  CK_DEVICE f32 probability(f32 distance, f32 scale) const {
    return native::exp2(native::fma(distance, scale * log2_e, -values[offset_kind]));
  }

 private:
  template <class T>
  static CK_DEVICE f32 dot(const T* left, const T* right) {
    constexpr int run = 16 / sizeof(T);
    f32 total = 0;
    CK_UNROLL
    for (int first = 0; first < Problem::value_dim; first += 4 * run) {
      const int own = first + lane_index() % 4 * run, column = min(own, Problem::value_dim - run);
      const Vec<T, run> a = load_vec<run>(left + column), b = load_vec<run>(right + column);
      f32 sum = 0;
      CK_UNROLL
      for (int i = 0; i < run; ++i) sum = native::fma(convert<f32>(a[i]), convert<f32>(b[i]), sum);
      total += own == column ? sum : 0;
    }
    total += shuffle_xor(total, 1);
    return total + shuffle_xor(total, 2);
  }
};

// Those of a step's queries in shared memory, one row for each kind.
template <class Problem>
struct StreamedStatistics {
  using Own = Statistics<Problem>;
  static constexpr int queries = Problem::step_rows;
  static_assert(queries <= 4 * wave_size);

  const f32* rows;

  // Those for the column of the lane's sum `i`. Neighbouring sums share a load.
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
