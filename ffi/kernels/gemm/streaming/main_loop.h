// A wave's walk down its strip of `b`. It shares nothing with other waves and meets no barrier.
//
// A wave requests a whole step, waits and multiplies, while other waves keep memory busy. A second
// step in registers measured no better on the H100, where a wait covers all of a wave's loads.

#pragma once

#include "kernels/gemm/streaming/scales.h"

namespace ck::streaming {

// Where a wave works.
struct Strip {
  i64 batch;
  int which;  // of a pair of matrices
  i64 first_row;
  int rows;  // of the tile that exist
  i64 first_column;
};

// Which steps along K a wave takes. Waves that take turns read neighbouring memory together.
struct Turns {
  u32 first;
  u32 period;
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

  struct Step {
    typename Weights<Problem>::Step b;
    typename Activations<Problem>::Step a;
    typename BScales::Step b_scales;
    typename AScales::Step a_scales;
  };

 public:
  CK_DEVICE MainLoop(const Problem& problem, const Strip& strip, Turns turns)
      : MainLoop(problem, strip, turns, problem.a(strip.batch), {problem, strip.first_column}) {}

  // Requests the first step.
  CK_DEVICE void start() {
    if (steps_ > 0) fetch<true>(step_);
  }

  CK_DEVICE LaneSums<Problem> finish() {
    LaneSums<Problem> sums = {};
    CK_NO_UNROLL
    for (int left = steps_; left > 0; --left) {
      multiply(step_, sums);
      if (left > 1) fetch<true>(step_);
    }
    if (Problem::ragged_k && rest_ > 0) {
      fetch<false>(step_);
      multiply(step_, sums);
    }
    return sums;
  }

 private:
  CK_DEVICE MainLoop(const Problem& problem, const Strip& strip, Turns turns,
                     const typename Problem::A& a, const Columns<Problem>& columns)
      : k_(turns.first * Problem::step_depth),
        k_stride_(turns.period * Problem::step_depth),
        steps_((u32(problem.k) / Problem::step_depth + turns.period - 1 - turns.first) /
               turns.period),
        rest_(int(problem.k) - int(k_ + steps_ * k_stride_)),
        b_(problem.b(strip.batch, strip.which), columns, k_),
        a_(a.moved(a.index(strip.first_row, k_)), strip.rows),
        b_scales_(problem, strip.batch, strip.which, columns),
        a_scales_(problem, strip.batch, strip.first_row, strip.rows) {}

  template <bool whole>
  CK_DEVICE void fetch(Step& step) {
    b_.template fetch<whole>(step.b, rest_, k_stride_);
    a_.template fetch<whole>(step.a, rest_, k_stride_);
    b_scales_.fetch(step.b_scales, k_);
    a_scales_.fetch(step.a_scales, k_);
    k_ += k_stride_;
  }

  // With `promotes`, the unit starts each step from zero, and its sums join the totals outside it.
  static CK_DEVICE void multiply(const Step& step, LaneSums<Problem>& sums) {
    using Sum = typename Problem::Accumulator;
    CK_UNROLL
    for (int tile = 0; tile < Lane::column_tiles; ++tile) {
      typename Unit::FragmentC products[Lane::row_tiles] = {};
      const auto for_each_product = [&](auto body) {
        CK_UNROLL
        for (int row_tile = 0; row_tile < Lane::row_tiles; ++row_tile) {
          CK_UNROLL
          for (int i = 0; i < Unit::outputs; ++i) {
            body(products[row_tile][i], row_tile * Lane::sum_rows + i % Lane::sum_rows,
                 tile * Unit::a_lines + i / Lane::sum_rows);
          }
        }
      };

      if constexpr (!Problem::promotes) {
        for_each_product([&](auto& product, int row, int column) { product = sums[row][column]; });
      }
      CK_UNROLL
      for (int k = 0; k < Lane::depth; k += Unit::k_per_lane) {
        const auto weights = step.b.fragment(tile, k);
        CK_UNROLL
        for (int row_tile = 0; row_tile < Lane::row_tiles; ++row_tile) {
          Unit::multiply(weights, step.a.fragment(row_tile, k), products[row_tile]);
        }
      }
      for_each_product([&](auto product, int row, int column) {
        const Sum term = step.b_scales.scaled(step.a_scales.scaled(Sum(product), row), column);
        sums[row][column] = Problem::promotes ? sums[row][column] + term : term;
      });
    }
  }

  u32 k_;  // of the next step to be fetched
  const u32 k_stride_;
  const int steps_;  // whole ones
  const int rest_;   // the depth of this wave's step at the end of K, if it has one
  Weights<Problem> b_;
  Activations<Problem> a_;
  const BScales b_scales_;
  const AScales a_scales_;
  Step step_;
};

}  // namespace ck::streaming
