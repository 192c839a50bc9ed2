// A step's scales and zero points. Unless `scales_first`, a step lies within one block, and the
// scales apply to its sums, in float32: scaling the weights themselves would round them.

#pragma once

#include "kernels/gemm/scaling.h"
#include "kernels/gemm/streaming/factors.h"

namespace ck::streaming {

struct Unscaled {
  static constexpr bool gains_by_small_scales = false;

  struct Step {
    template <class T>
    CK_DEVICE T scaled(T sum, int) const {
      return sum;
    }
  };

  template <class... Arguments>
  CK_DEVICE Unscaled(const Arguments&...) {}
  template <bool whole = true>
  CK_DEVICE void fetch(Step&, u32, int = 0) const {}
};

// The scales of a lane's columns of `b`: one patch for the step, or else one for each of its runs.
template <class Problem>
class ColumnScales {
  using Lane = Lanes<Problem>;
  static constexpr bool is_uniform = Scaling<Problem>::KBlocks::spans(Problem::step_depth);
  static constexpr int patches = is_uniform ? 1 : Lane::runs;

  using Patch = typename Scaling<Problem>::template Patch<Lane::columns, Lane::run>;

 public:
  static constexpr bool gains_by_small_scales =
      Patch::template gains_by_small_scales<typename Problem::Unit::A>;

  struct Step {
    Patch own[patches];

    // The patch that holds the lane's value `k`.
    CK_DEVICE const Patch& at(int k) const { return own[k / Lane::run % patches]; }

    // The whole wave must call it.
    CK_DEVICE bool are_small() const {
      bool has_large = false;
      static_for<patches>([&](int i) { has_large |= own[i].has_large_scale(); });
      return !any_lane(has_large);
    }

    CK_DEVICE f32 scaled(f32 sum, int column) const {
      return scales_sums<Problem> ? sum * own[0].scale({column, 0}) : sum;
    }
  };

  CK_DEVICE ColumnScales(const Factors<Problem>& maps, int which, const Columns<Problem>& own)
      : scaling_(maps, which), own_(own) {}

  template <bool whole>
  CK_DEVICE void fetch(Step& step, u32 k, int rest) const {
    CK_UNROLL
    for (int i = 0; i < patches; ++i) {
      const int step_k = is_uniform ? 0 : Lane::first_k() + i * Lane::run_stride;
      const int left = whole || is_uniform ? Lane::run : rest - step_k;
      step.own[i].read(scaling_, own_.first, own_.count, k + step_k, left);
    }
  }

 private:
  const Scaling<Problem> scaling_;
  const Columns<Problem> own_;
};

// One scale for each row of which a lane holds sums.
template <class Problem>
class RowScales {
  using Lane = Lanes<Problem>;
  using Scales = typename Factors<Problem>::template Map<Factors<Problem>::gathers_a,
                                                         typename Problem::AScale, true>;
  static constexpr int rows = Lane::row_tiles * Lane::sum_rows;

 public:
  struct Step {
    typename Scales::Element scales[rows];

    CK_DEVICE f32 scaled(f32 sum, int row) const { return sum * convert<f32>(scales[row]); }
  };

  CK_DEVICE RowScales(const Factors<Problem>& maps, i64 first_row, int existing_rows)
      : scales_(maps.a_scales()), first_row_(first_row), last_(existing_rows - 1) {}

  CK_DEVICE void fetch(Step& step, u32 k) const {
    const u32 block = k / Problem::a_scale_block;
    CK_UNROLL
    for (int i = 0; i < rows; ++i) {
      const int row = min(Lane::sum_row(i), last_);
      step.scales[i] = scales_.template read<1>(first_row_ + row, block)[0];
    }
  }

 private:
  const Scales scales_;
  const i64 first_row_;
  const int last_;
};

}  // namespace ck::streaming
