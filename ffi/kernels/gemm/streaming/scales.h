// The scales of blocks along K. A step lies within one block, so they apply to its sums, in
// float32: scaling the weights themselves would round them.

#pragma once

#include "kernels/gemm/streaming/factors.h"

namespace ck::streaming {

struct Unscaled {
  struct Step {
    template <class T>
    CK_DEVICE T scaled(T sum, int) const {
      return sum;
    }
  };

  template <class... Arguments>
  CK_DEVICE Unscaled(const Arguments&...) {}
  CK_DEVICE void fetch(Step&, u32) const {}
};

// One scale for each of a lane's columns.
template <class Problem>
class ColumnScales {
  using Scales = StridedMap<typename Problem::BScale, Factors<Problem>::B::k_major>;
  static constexpr int columns = Lanes<Problem>::columns;

 public:
  struct Step {
    using Stored = typename Scales::Element;
    // Scales that are loaded singly stay apart, since packing them would wait for their loads.
    Vec<Stored, columns, !Scales::k_major && is_packed<Stored, columns>> scales;

    CK_DEVICE f32 scaled(f32 sum, int column) const { return sum * convert<f32>(scales[column]); }
  };

  CK_DEVICE ColumnScales(const Factors<Problem>& maps, int which, const Columns<Problem>& own)
      : scales_(maps.b_scales(which)), own_(own) {}

  CK_DEVICE void fetch(Step& step, u32 k) const {
    const u32 block = k / Problem::b_scale_block;
    if constexpr (Scales::k_major) {
      CK_UNROLL
      for (int i = 0; i < columns; ++i) {
        const i64 column = own_.first + min(i, own_.count - 1);
        step.scales[i] = scales_.template read<1>(column, block)[0];
      }
    } else {
      step.scales = scales_.template read<columns>(own_.first, block, own_.count);
    }
  }

 private:
  const Scales scales_;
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
