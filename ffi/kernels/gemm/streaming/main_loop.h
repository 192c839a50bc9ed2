// A wave's walk down its strip of `b`. It shares nothing with other waves and meets no barrier.
//
// A wave requests a whole step, waits and multiplies, while other waves keep memory busy. Widening
// takes so long that they cannot, so a wave may request the next step before it multiplies. More
// steps in registers would gain nothing, since NVIDIA's compiler makes a wait cover all loads.

#pragma once

#include "kernels/gemm/streaming/ring.h"
#include "kernels/gemm/streaming/scales.h"

namespace ck::streaming {

// Where a wave works.
struct Strip {
  i64 batch;
  int group;
  int which;  // of a pair of matrices
  i64 first_row;
  int rows;  // of the tile that exist
  i64 first_column;
};

// Where along K a wave's steps start: at `begin`, and then every `stride` values before `end`.
struct WaveSteps {
  u32 begin, end, stride;
};

// A lane's sums: for each of its rows, its columns.
template <class Problem>
using LaneSums = Vec<Vec<typename Problem::Accumulator, Lanes<Problem>::columns>,
                     Lanes<Problem>::row_tiles * Lanes<Problem>::sum_rows>;

template <class Problem>
class MainLoop {
  using Lane = Lanes<Problem>;
  using Unit = typename Problem::Unit;
  using AScales = Conditional<Problem::a_scale_block != 0, RowScales<Problem>, Unscaled>;
  using BScales = Conditional<Problem::b_scale_block != 0, ColumnScales<Problem>, Unscaled>;
  using RingMemory = typename Ring<Problem>::Memory;
  static constexpr int stages = Lookahead<Problem>::stages;

  struct Step {
    typename Weights<Problem>::Step b;
    typename Activations<Problem>::Step a;
    typename BScales::Step b_scales;
    typename AScales::Step a_scales;
  };

 public:
  CK_DEVICE MainLoop(const Problem& problem, const Strip& strip, WaveSteps steps,
                     RingMemory& memory)
      : MainLoop({problem, strip.batch, strip.group}, strip, steps, {problem, strip.first_column},
                 memory) {}

  // Requests the first steps. Loads return in order, so the first step's all come first.
  CK_DEVICE void start() {
    ring_.request(steps_ > 0, k_stride_);
    if (steps_ > 0) fetch<true>();
    for (int stage = 1; stage < stages; ++stage) ring_.request(steps_ > stage, k_stride_);
  }

  CK_DEVICE LaneSums<Problem> finish() {
    LaneSums<Problem> sums = {};
    CK_NO_UNROLL
    for (int left = steps_; left > 0; --left) {
      if constexpr (Lookahead<Problem>::exists) {
        Step step = step_;
        ring_.take(step.b);
        if (left > 1) fetch<true>();
        ring_.request(left > stages, k_stride_);
        multiply(step, &sums);
      } else {
        multiply(step_, &sums);
        if (left > 1) fetch<true>();
      }
    }
    if (Problem::ragged_k && rest_ > 0) {
      fetch<false>();
      multiply(step_, &sums);
    }
    if constexpr (Weights<Problem>::shrinks) {
      static_for<Lane::row_tiles * Lane::sum_rows * Lane::columns>([&](int i) {
        sums[i / Lane::columns][i % Lane::columns] *= Weights<Problem>::Shrunk::factor;
      });
    }
    return sums;
  }

 private:
  CK_DEVICE MainLoop(const Factors<Problem>& maps, const Strip& strip, WaveSteps steps,
                     const Columns<Problem>& columns, RingMemory& memory)
      : k_(steps.begin),
        k_stride_(steps.stride),
        steps_((steps.end + steps.stride - Problem::step_depth - steps.begin) / steps.stride),
        rest_(int(steps.end) - int(k_ + steps_ * k_stride_)),
        b_(maps.b(strip.which), columns, k_),
        ring_(memory, maps.b(strip.which), strip.first_column, k_),
        sorted_(maps.problem, strip.which, k_),
        a_(maps.a().moved(strip.first_row + first_row_of_copy(maps.problem, strip.which), k_),
           strip.rows),
        b_scales_(maps, strip.which, columns),
        a_scales_(maps, strip.first_row, strip.rows) {}

  // Each order has its own copy of `a`.
  static CK_DEVICE i64 first_row_of_copy(const Problem& problem, int which) {
    return is_sorted<Problem> ? which * problem.m : 0;
  }

  template <bool whole>
  CK_DEVICE void fetch() {
    u32 k_of_scales = k_;
    if constexpr (is_sorted<Problem>) {
      b_.gather(step_.b, sorted_);
      k_of_scales = sorted_.k_of_scales();
      sorted_.read(k_ + k_stride_);
    } else if constexpr (stages == 0) {
      b_.template fetch<whole>(step_.b, rest_, k_stride_);
    }
    a_.template fetch<whole>(step_.a, rest_, k_stride_);
    b_scales_.template fetch<whole>(step_.b_scales, k_of_scales, rest_);
    a_scales_.fetch(step_.a_scales, k_);
    k_ += k_stride_;
  }

  // Through a reference, ROCm 7's compiler would widen the loads, and keep the sums in scratch.
  static CK_DEVICE void multiply(const Step& step, LaneSums<Problem>* sums) {
    if constexpr (BScales::gains_by_small_scales) {
      if (step.b_scales.are_small()) {
        return static_for<Lane::column_tiles>([&](int tile) { multiply<true>(step, tile, *sums); });
      }
    }
    static_for<Lane::column_tiles>([&](int tile) { multiply<false>(step, tile, *sums); });
  }

  // With `promotes`, the unit starts each step from zero, and its sums join the totals outside it.
  template <bool has_small_scales>
  static CK_DEVICE void multiply(const Step& step, int tile, LaneSums<Problem>& sums) {
    using Sum = typename Problem::Accumulator;
    typename Unit::FragmentC products[Lane::row_tiles] = {};
    const auto for_each_product = [&](auto body) {
      static_for<Lane::row_tiles * Unit::outputs>([&](int n) {
        const int row_tile = n / Unit::outputs, i = n % Unit::outputs;
        body(products[row_tile][i], row_tile * Lane::sum_rows + i % Lane::sum_rows,
             tile * Unit::a_lines + i / Lane::sum_rows);
      });
    };

    if constexpr (!Problem::promotes) {
      for_each_product([&](auto& product, int row, int column) { product = sums[row][column]; });
    }
    static_for<Lane::depth / Unit::k_per_lane>([&](int i) {
      const int k = i * Unit::k_per_lane;
      const auto weights = step.b.template fragment<has_small_scales>(tile, k, step.b_scales);
      static_for<Lane::row_tiles>([&](int row_tile) {
        Unit::multiply(weights, step.a.fragment(row_tile, k), products[row_tile]);
      });
    });
    for_each_product([&](auto product, int row, int column) {
      const Sum term = step.b_scales.scaled(step.a_scales.scaled(Sum(product), row), column);
      sums[row][column] = Problem::promotes ? sums[row][column] + term : term;
    });
  }

  u32 k_;  // of the next step to be fetched
  const u32 k_stride_;
  const int steps_;  // whole ones
  const int rest_;   // the depth of this wave's step at the end of K, if it has one
  Weights<Problem> b_;
  Ring<Problem> ring_;
  SortedRows<Problem> sorted_;
  Activations<Problem> a_;
  const BScales b_scales_;
  const AScales a_scales_;
  Step step_;
};

}  // namespace ck::streaming
