// The scales and zero points of `b`, which stands for `(b - zero point) * scale`: which of them
// belong to an element, and how they are applied. They are read as they are stored.
//
// `scale_members` in `_plan/gemm/members.py` generates the members of `Problem` that are used here.

#pragma once

#include "kernels/gemm/index_map.h"

namespace ck {

// How `b` is quantized. A problem that does not say has at most a scale for each column and block.
template <class Problem, class = void>
struct Form {
  static constexpr int b_scale_columns = 1, group_index = 0;
  static constexpr bool has_zero_points = false, scales_first = false;
};
template <class Problem>
struct Form<Problem, decltype(void(Problem::scales_first))> : Problem {};

// Whether a main loop must apply the scales of `b` to each block's sums, which rounds nothing.
template <class Problem>
constexpr bool scales_sums = Problem::b_scale_block != 0 && !Form<Problem>::scales_first;

// Whether the values of `b` need more than a cast before they are multiplied.
template <class Problem>
constexpr bool dequantizes = Form<Problem>::has_zero_points || Form<Problem>::scales_first;

// The two ways in which an axis is divided. Each gives the block of a position.
template <int size>
struct EqualBlocks {
  static constexpr bool is_identity = size == 1;
  // Whether each aligned run of this length lies in one block.
  static constexpr bool spans(int length) { return size % length == 0; }

  template <class Integer>
  CK_DEVICE Integer operator()(Integer position, bool = true) const {
    return Integer(Unsigned<sizeof(Integer)>(position) / size);
  }
};

struct IndexedBlocks {
  static constexpr bool is_identity = false;
  static constexpr bool spans(int length) { return length == 1; }

  const i32* indices;
  i32 last;

  CK_DEVICE u32 operator()(i64 position, bool exists = true) const {
    return max(min(exists ? load(indices + position) : 0, last), 0);
  }
};

// An element of `b`, counted from the corner of a patch.
struct Cell {
  int line, k;
};

// The entries of a table of scales or zero points for a patch of `b`, whose sides are those of `b`
// as it is stored. Entries that are loaded apart stay apart: packing them would wait for the loads.
template <class Table, class RowBlocks, class ColumnBlocks, bool k_major, int height, int width>
class Entries {
  static constexpr int rows = Table::per_row && !RowBlocks::spans(height) ? height : 1;
  static constexpr int columns = Table::per_column && !ColumnBlocks::spans(width) ? width : 1;
  static constexpr int run = ColumnBlocks::is_identity ? columns : 1;

 public:
  using Element = typename Table::Element;

  // What lies past the rows and the columns that are `left` reads as zero.
  template <class Row, class Column>
  CK_DEVICE void read(const Table& table, RowBlocks row_blocks, Row row, int rows_left,
                      ColumnBlocks column_blocks, Column column, int columns_left) {
    CK_UNROLL
    for (int i = 0; i < rows; ++i) {
      const bool exists = i < rows_left;
      const auto block = row_blocks(row + i, exists);
      CK_UNROLL
      for (int j = 0; j < columns; j += run) {
        const i64 index = table.index(block, column_blocks(column + j, j < columns_left));
        runs_[i][j / run] = table.template read<run>(index, exists ? columns_left - j : 0);
      }
    }
  }

  template <class T>
  CK_DEVICE T at(Cell cell) const {
    constexpr int together = bits_of<Element> == 4 ? min(run, 2) : 1;
    const Run<Element, together> stored = {run_of(cell)[place(cell) / together]};
    return convert_run<T, together>(stored)[place(cell) % together];
  }

  // Whether any byte has its top bit set.
  CK_DEVICE bool has_top_bit() const {
    u32 all = 0;
    static_for<rows * columns>([&](int i) {
      all |= word(k_major ? Cell{i / columns, i % columns} : Cell{i % columns, i / columns});
    });
    return all & 0x80808080;
  }

  // The entries of two cells, after `widen` has made a pair of halves of their `StoredPair`.
  template <class Widen>
  CK_DEVICE u32 pair(Cell first, Cell second, Widen widen) const {
    constexpr int per_word = 32 / bits_of<Element>, half = per_word / 2;
    const int i = place(first) % per_word, j = place(second) % per_word;
    if (run >= per_word && row(first) == row(second) && place(first) == place(second)) {
      // Two cells with one entry need only half a pair, so another entry is widened with it.
      const u32 shared = word(first);
      return repeat_half(widen({shared, i % half, shared, i % half + half}), i / half);
    }
    return widen({word(first), i, word(second), j});
  }

 private:
  using Stored = Run<Element, run>;

  static CK_DEVICE int row(Cell cell) { return (k_major ? cell.line : cell.k) % rows; }
  static CK_DEVICE int column(Cell cell) { return (k_major ? cell.k : cell.line) % columns; }
  static CK_DEVICE int place(Cell cell) { return column(cell) % run; }

  CK_DEVICE const Stored& run_of(Cell cell) const { return runs_[row(cell)][column(cell) / run]; }

  CK_DEVICE u32 word(Cell cell) const {
    using Word = Unsigned<min(sizeof(Stored), sizeof(u32))>;
    const auto words = bit_cast<Vec<Word, sizeof(Stored) / sizeof(Word)>>(run_of(cell));
    return words[place(cell) * bits_of<Element> / 32];
  }

  Stored runs_[rows][columns / run];
};

// The zero points. Where there are none, the scales stand in, and are never read as such.
template <class Problem, bool exists = Form<Problem>::has_zero_points>
struct ZeroTableOf {
  using Type = typename Problem::BScale;
  static CK_DEVICE Type get(const Factors<Problem>& maps, int which) {
    return maps.b_scales(which).matrix();
  }
};
template <class Problem>
struct ZeroTableOf<Problem, true> {
  using Type = typename Problem::BZeroPoint;
  static CK_DEVICE Type get(const Factors<Problem>& maps, int which) {
    return maps.b_zero_points(which).matrix();
  }
};

// The scales and zero points of one matrix `b`, which must have scales.
template <class Problem>
class Scaling {
  using Maps = Factors<Problem>;
  using Stored = typename Maps::B::Element;
  using Wide = typename Problem::Accumulator;
  static constexpr bool k_major = Maps::B::k_major;

  template <char axis, int size>
  using Blocks = Conditional<Form<Problem>::group_index == axis, IndexedBlocks, EqualBlocks<size>>;

  using ZeroTable = typename ZeroTableOf<Problem>::Type;

 public:
  using LineBlocks = Blocks<'n', Form<Problem>::b_scale_columns>;
  using KBlocks = Blocks<'k', Problem::b_scale_block>;

  CK_DEVICE Scaling(const Maps& maps, int which)
      : scales(maps.b_scales(which).matrix()), zero_points(ZeroTableOf<Problem>::get(maps, which)) {
    if constexpr (Form<Problem>::group_index != 0) {
      const auto list = maps.b_group_index(which).matrix();
      const IndexedBlocks blocks = {list.address(list.offset), i32(maps.problem.b_last_block)};
      if constexpr (Form<Problem>::group_index == 'n') line_blocks = blocks;
      if constexpr (Form<Problem>::group_index == 'k') k_blocks = blocks;
    }
  }

  // What a thread holds for `lines` by `depth` elements, whose corner is a multiple of those sizes.
  // Cells must be known at compile time.
  template <int lines, int depth>
  class Patch {
    template <class Table>
    using Of = Conditional<k_major, Entries<Table, LineBlocks, KBlocks, true, lines, depth>,
                           Entries<Table, KBlocks, LineBlocks, false, depth, lines>>;
    using Scale = typename Problem::BScale::Element;
    using Zero = typename ZeroTable::Element;

    template <class To>
    static constexpr bool subtracts_in_pairs() {
      if constexpr (is_small_integer<Stored> && is_small_integer<Zero>) {
        const i64 farthest = max(i64{detail::highest<Stored>} - detail::lowest<Zero>,
                                 i64{detail::highest<Zero>} - detail::lowest<Stored>);
        return is_same<To, f16> || farthest <= 256;
      }
      return false;
    }

   public:
    // Whether `dequantized_pair` applies: 16-bit arithmetic then rounds as that in float32 would.
    template <class To>
    static constexpr bool works_in_pairs =
        widens_in_pairs<To, Stored> &&
        (!Form<Problem>::has_zero_points || subtracts_in_pairs<To>()) &&
        (!Form<Problem>::scales_first || widens_in_pairs<To, Scale>);

    // Whether `dequantized_pair` has a faster form for scales of at most 1.
    template <class To>
    static constexpr bool gains_by_small_scales =
        !is_amd && Form<Problem>::scales_first && !Form<Problem>::has_zero_points &&
        is_same<To, bf16> && is_same<Stored, e2m1> && is_same<Scale, e8m0>;
    CK_DEVICE bool has_large_scale() const { return scales_.has_top_bit(); }

    // `lines_left` and `k_left` count from the patch's corner to the matrix's edges.
    template <class K>
    CK_DEVICE void read(const Scaling& from, i64 line, int lines_left, K k, int k_left) {
      const auto fill = [&](auto& entries, const auto& table) {
        if constexpr (k_major) {
          entries.read(table, from.line_blocks, line, lines_left, from.k_blocks, k, k_left);
        } else {
          entries.read(table, from.k_blocks, k, k_left, from.line_blocks, line, lines_left);
        }
      };
      fill(scales_, from.scales);
      if constexpr (Form<Problem>::has_zero_points) fill(zeros_, from.zero_points);
    }

    CK_DEVICE Wide scale(Cell cell) const { return scales_.template at<Wide>(cell); }

    // An element less its zero point, and with `scales_first` times its scale.
    CK_DEVICE Wide dequantized(Wide value, Cell cell) const {
      if constexpr (Form<Problem>::has_zero_points) value -= zeros_.template at<Wide>(cell);
      return Form<Problem>::scales_first ? value * scale(cell) : value;
    }

    // The same for two elements, rounded to a pair of `To`.
    template <class To, bool has_small_scales = false>
    CK_DEVICE u32 dequantized_pair(StoredPair<Stored> values, Cell first, Cell second) const {
      u32 pair;
      if constexpr (has_small_scales) {
        const auto prepare = [](StoredPair<Scale> scales) { return SmallScales::prepare(scales); };
        return SmallScales::multiply(values, scales_.pair(first, second, prepare));
      } else if constexpr (Form<Problem>::has_zero_points) {
        using Zeros = ZeroPoints<To, Stored, Zero>;
        const auto prepare = [](StoredPair<Zero> zeros) { return Zeros::prepare(zeros); };
        pair = Zeros::subtract(values, zeros_.pair(first, second, prepare));
      } else {
        pair = widen_pair<To>(values);
      }
      if constexpr (Form<Problem>::scales_first) {
        const auto widen = [](StoredPair<Scale> scales) { return widen_pair<To>(scales); };
        pair = multiply_halves<To>(pair, scales_.pair(first, second, widen));
      }
      return pair;
    }

    // Two integers less the zero point that they share, as `ShrunkIntegers` gives them.
    template <class To>
    CK_DEVICE u32 shrunk_pair(StoredPair<Stored> values, Cell cell) const {
      using Integers = ShrunkIntegers<To, Stored>;
      const auto prepare = [](StoredPair<Zero> zeros) { return Integers::prepare(zeros); };
      return Integers::subtract(values, zeros_.pair(cell, cell, prepare));
    }

   private:
    Of<typename Problem::BScale> scales_;
    Of<ZeroTable> zeros_;
  };

  const typename Problem::BScale scales;
  const ZeroTable zero_points;
  LineBlocks line_blocks;
  KBlocks k_blocks;
};

// Rounds what `Patch::dequantized` gave to the type that is multiplied.
template <class Problem, class To, class Wide, int N>
CK_DEVICE Vec<To, N> round_dequantized(const Vec<Wide, N>& values) {
  if constexpr (Form<Problem>::scales_first) return convert<To>(values);
  return convert_exactly<To>(values);
}

}  // namespace ck
