// The scales and zero points of a strip of `b`, widened once for all the rows that share them.

#pragma once

#include "cpu/gemm_panels.h"
#include "cpu/rounding.h"
#include "kernels/gemm/scaling.h"

namespace ck::cpu_gemm {

struct Unscaled {
  template <class... Arguments>
  CK_DEVICE explicit Unscaled(const Arguments&...) {}
  CK_DEVICE void cover(i64, int, i64, int) {}

  template <class Values>
  CK_DEVICE Values operator()(Values values, int, i64) const {
    return values;
  }
};

// Rows and columns are those of `b` as it is stored. A strip has at most `longest` columns, of
// which the first is a multiple of `alignment`.
template <class Problem, int longest, int alignment>
class StripScales {
  using T = typename Problem::Accumulator;
  using Tables = Scaling<Problem>;
  static constexpr bool k_major = Problem::transpose_b;
  using RowBlocks = Conditional<k_major, typename Tables::LineBlocks, typename Tables::KBlocks>;
  static constexpr int block = k_major ? Problem::b_scale_block : Form<Problem>::b_scale_columns;
  static constexpr bool is_indexed = Form<Problem>::group_index == (k_major ? 'k' : 'n');

  // A line has an entry for each `step` columns: for whole vectors, or else for each value.
  static constexpr int step = block % simd::lanes<T> == 0 ? min(block & -block, alignment) : 1;
  static constexpr bool is_direct = block == step && !is_indexed;  // the entries are the table's
  static constexpr int lines = RowBlocks::spans(panel_rows) ? 1 : panel_rows;

 public:
  CK_DEVICE StripScales(const Factors<Problem>& maps, int which) : tables_(maps, which) {}

  // Prepares for the strip at (row, column). Strips with the same `column` have the same `width`.
  CK_DEVICE void cover(i64 row, int height, i64 column, int width) {
    if constexpr (!is_direct) {
      if (column != lines_[0].column) find_blocks(column, width);
    }
    for (int i = 0; i < min(lines, height); ++i) {
      const i64 own = k_major ? tables_.line_blocks(row + i) : tables_.k_blocks(row + i);
      Line& line = lines_[i];
      if (own == line.row && column == line.column) continue;
      line.row = own;
      line.column = column;
      spread(line.scales, tables_.scales, own, column, width);
      if constexpr (Form<Problem>::has_zero_points) {
        spread(line.zero_points, tables_.zero_points, own, column, width);
      }
    }
  }

  // Dequantizes a value, or a vector of them, at that place within the strip.
  template <class Values>
  CK_DEVICE Values operator()(Values values, int row, u64 column) const {
    constexpr int count = step == 1 ? sizeof values / sizeof(T) : 1;
    const Line& line = lines_[row % lines];
    if constexpr (Form<Problem>::has_zero_points) {
      values -= simd::load<T, count>(line.zero_points + column / step);
    }
    values *= simd::load<T, count>(line.scales + column / step);
    if constexpr (Form<Problem>::scales_first) return rounded(values);
    return values;
  }

 private:
  struct Line {
    alignas(64) T scales[longest / step];
    alignas(64) T zero_points[Form<Problem>::has_zero_points ? longest / step : 1];
    i64 row = -1, column = -1;
  };

  CK_DEVICE void find_blocks(i64 column, int width) {
    for (int i = 0; i < ceil_div(width, step); ++i) {
      const i64 at = column + i * step;
      blocks_[i] = k_major ? tables_.k_blocks(at) : tables_.line_blocks(at);
      lowest_ = i ? min(lowest_, blocks_[i]) : blocks_[i];
      highest_ = i ? max(highest_, blocks_[i]) : blocks_[i];
    }
  }

  template <class Table>
  CK_DEVICE void spread(T* to, const Table& table, i64 row, i64 column, int width) const {
    const int count = ceil_div(width, step);
    if constexpr (is_direct) {
      widen<T>(to, table, table.index(row, column / step), count, table.per_column);
    } else if (highest_ - lowest_ < count) {  // each is widened once, and then copied
      T wide[longest / step];
      widen<T>(wide, table, table.index(row, lowest_), highest_ - lowest_ + 1, table.per_column);
      for (int i = 0; i < count; ++i) to[i] = wide[blocks_[i] - lowest_];
    } else {
      for (int i = 0; i < count; ++i) to[i] = value_at<T>(table, table.index(row, blocks_[i]));
    }
  }

  template <class Values>
  static CK_DEVICE Values rounded(Values values) {
    using Factor = typename Problem::BFactor;
    if constexpr (is_same<Factor, T>) {
      return values;
    } else {
      constexpr int count = sizeof values / sizeof(T);
      T each[count];
      simd::store(each, values);
      if constexpr (is_same<Factor, f16>) {
        f16 halves[count];
        if (native::convert_prefix(each, halves, count) == count) {
          return simd::load<T, count>(halves);
        }
      }
      CK_NO_UNROLL  // the vectoriser wants the loop
      for (int i = 0; i < count; ++i) each[i] = cpu::rounded_as<Factor>(each[i]);
      return simd::load<T, count>(each);
    }
  }

  const Tables tables_;
  Line lines_[lines];
  // The table's column for each entry of a line, and the range of those.
  i64 blocks_[is_direct ? 1 : longest / step], lowest_ = 0, highest_ = 0;
};

}  // namespace ck::cpu_gemm
