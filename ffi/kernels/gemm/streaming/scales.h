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
  using Scales = typename Problem::BScale;
  static constexpr int columns = Lanes<Problem>::columns;

 public:
  struct Step {
    using Stored = typename Scales::Element;
    // Scales that are loaded singly stay apart, since packing them would wait for their loads.
    Vec<Stored, columns, !Problem::transpose_b && is_packed<Stored, columns>> scales;

    CK_DEVICE f32 scaled(f32 sum, int column) const { return sum * convert<f32>(scales[column]); }
  };

  CK_DEVICE ColumnScales(const Problem& problem, i64 batch, int which, const Columns<Problem>& own)
      : scales_(problem.b_scale(batch, which)), own_(own) {}

  CK_DEVICE void fetch(Step& step, u32 k) const {
    const u32 block = k / Problem::b_scale_block;
    if constexpr (Problem::transpose_b) {
      CK_UNROLL
      for (int i = 0; i < columns; ++i) {
        const i64 column = own_.first + min(i, own_.count - 1);
        step.scales[i] = load(scales_.address(scales_.index(column, block)));
      }
    } else {
      step.scales = scales_.template read<columns>(scales_.index(block, own_.first), own_.count);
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
  using Scales = typename Problem::AScale;
  static constexpr int rows = Lane::row_tiles * Lane::sum_rows;

 public:
  struct Step {
    typename Scales::Element scales[rows];

    CK_DEVICE f32 scaled(f32 sum, int row) const { return sum * convert<f32>(scales[row]); }
  };

  CK_DEVICE RowScales(const Problem& problem, i64 batch, i64 first_row, int existing_rows)
      : scales_(problem.a_scale(batch)), first_row_(first_row), last_(existing_rows - 1) {}

  CK_DEVICE void fetch(Step& step, u32 k) const {
    const u32 block = k / Problem::a_scale_block;
    CK_UNROLL
    for (int i = 0; i < rows; ++i) {
      const int row = min(Lane::sum_row(i), last_);
      step.scales[i] = load(scales_.address(scales_.index(first_row_ + row, block)));
    }
  }

 private:
  const Scales scales_;
  const i64 first_row_;
  const int last_;
};

}  // namespace ck::streaming
