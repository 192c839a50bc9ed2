// The online softmax of a lane's two rows, in base 2.

#pragma once

#include "arch/hopper/arithmetic.h"
#include "arch/hopper/hints.h"
#include "kernels/attention/hopper/products.h"
#include "kernels/attention/scores.h"

namespace ck::hopper::attention {

// One FMA scales and shifts a score, but keeps the rounding error of the offset. Where that is
// large, as under a bias of -1e30, the maximum must be subtracted first.
CK_DEVICE bool is_large_offset(f32 offset) { return math::abs(offset) > 1024; }

class Softmax {
 public:
  // The softmax is that of the scores times `scale`, which is positive.
  CK_DEVICE explicit Softmax(f32 scale) : scale_(scale), to_binary_(scale * math::log2_e<f32>) {}

  // Turns scores into weights, relative to the largest score so far. Returns the factors by which
  // the earlier weights shrink.
  template <int Columns>
  CK_DEVICE Vec<f32, 2> weigh(Sums<Columns>& scores) {
    Vec<f32, 2> factors, origin, offset;
    CK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const f32 largest = native::at_least(row_maximum(scores, half), maximum_[half]);
      origin[half] = largest == -infinity<f32>() ? 0 : largest;
      factors[half] = native::exp2((maximum_[half] - origin[half]) * to_binary_);
      offset[half] = origin[half] * to_binary_;
      maximum_[half] = largest;
    }
    if (any_lane(is_large_offset(offset[0]) || is_large_offset(offset[1]))) {
      keep_branch();
      CK_UNROLL
      for (int i = 0; i < scores.count; ++i) {
        scores[i] = subtract_unfused(scores[i], origin[scores.half(i)]);
      }
      offset = {};
    }
    CK_UNROLL
    for (int i = 0; i < scores.count; ++i) {
      const int half = scores.half(i);
      scores[i] = native::exp2(native::fma(scores[i], to_binary_, -offset[half]));
      total_[half] = native::fma(total_[half], scores.column(i) ? 1 : factors[half], scores[i]);
    }
    return factors;
  }

  struct Totals {
    Vec<f32, 2> reciprocal, maximum, log_sum;
  };

  // A row that saw no key has `if_empty`, 0 and infinity.
  CK_DEVICE Totals finish(f32 if_empty) const {
    Totals totals;
    CK_UNROLL
    for (int half = 0; half < 2; ++half) {
      f32 total = total_[half] + shuffle_xor(total_[half], 1);
      total += shuffle_xor(total, 2);
      totals.reciprocal[half] = total == 0 ? if_empty : native::reciprocal(total);
      totals.maximum[half] = total == 0 ? 0 : maximum_[half] * scale_;
      totals.log_sum[half] = total == 0 ? infinity<f32>() : native::log2(total) * math::ln_2;
    }
    return totals;
  }

 private:
  // Two chains for each row hide the latency of the comparisons.
  template <int Columns>
  static CK_DEVICE f32 row_maximum(const Sums<Columns>& scores, int half) {
    f32 even = scores[2 * half], odd = scores[2 * half + 1];
    CK_UNROLL
    for (int i = 4 + 2 * half; i < scores.count; i += 4) {
      even = native::at_least(even, scores[i]);
      odd = native::at_least(odd, scores[i + 1]);
    }
    f32 largest = native::at_least(even, odd);
    largest = native::at_least(largest, shuffle_xor(largest, 1));
    return native::at_least(largest, shuffle_xor(largest, 2));
  }

  f32 scale_, to_binary_;
  Vec<f32, 2> maximum_ = {-infinity<f32>(), -infinity<f32>()};
  Vec<f32, 2> total_ = {};  // of this lane's columns
};

}  // namespace ck::hopper::attention
