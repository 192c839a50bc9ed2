// One wave's rows of a tile of scores, and the two products around them, on any matrix unit.
//
// A block *owns* some lines, queries or keys, and each wave takes a range of those as its rows. The
// columns are the lines of a tile in shared memory. The scores never leave the registers: a unit
// lets the caller choose which values of k a lane supplies, so each supplies the ones that it has.

#pragma once

#include "kernels/attention/tiled/stream.h"

namespace ck {

template <class Problem>
class WaveRows {
  using Unit = typename Problem::Unit;
  using Element = typename Problem::Element;
  using T = typename Problem::Accumulator;
  static constexpr int bands = Problem::bands, across = Problem::tile_lines / Unit::columns;
  static constexpr int lines = Unit::a_lines, per_line = Unit::outputs / lines;
  static constexpr int k_per_lane = Unit::k_per_lane;

 public:
  static constexpr int rows = bands * lines, columns = across * per_line;  // of one lane
  static constexpr int run = Unit::output_run;  // of its columns that are neighbours

  using Row = Vec<T, columns>;
  using Values = Vec<Row, rows>;
  template <int width>
  using Sums = typename Unit::FragmentC[bands][padded_width(width) / Unit::columns];

  // Where a lane's values lie among the block's own lines, and among a tile's.
  static CK_DEVICE int first_row() { return thread_index() / u32{wave_size} * bands * Unit::rows; }
  static CK_DEVICE int row(int r) {
    return first_row() + r / lines * Unit::rows + Unit::a_row(lane(), r % lines);
  }
  static CK_DEVICE int column(int c) {
    return Unit::c_column(lane(), 0) + c / per_line * Unit::columns +
           Unit::c_column(0, c % per_line);
  }

  // Whether this is the first of the lanes that share its rows.
  static CK_DEVICE bool leads_row() { return Unit::c_column(lane(), 0) == 0; }

  // Combines the `x` of those lanes, in one order for all of them.
  template <class Combine>
  static CK_DEVICE T over_row(T x, const Combine& combine) {
    CK_UNROLL
    for (int step = 1; step < sharers; step *= 2) x = combine(x, shuffle_xor(x, step * apart()));
    return x;
  }

  static CK_DEVICE T row_sum(T x) {
    return over_row(x, [](T a, T b) { return a + b; });
  }

  // The wave's own lines of a matrix, as left operands. If `is_held`, they stay in registers.
  template <class Matrix, int width, bool is_held>
  class OwnLines {
   public:
    // A lane takes this many neighbouring values of a line at once. With 32 bytes, the lanes of an
    // NVIDIA chip that read together meet no bank conflict.
    static constexpr int padded = padded_width(width);
    static constexpr int bytes =
        Unit::has_ldmatrix && padded * sizeof(Element) % 128 == 0 ? 32 : 16;
    static constexpr int length = max(k_per_lane, bytes / int(sizeof(Element)));
    static constexpr int depth = Unit::k_groups * length, steps = padded / depth;
    using Piece = Vec<Element, length>;

    // `line(r)` gives the matrix that starts with the lane's r-th row.
    template <class Line>
    CK_DEVICE explicit OwnLines(const Line& line) {
      CK_UNROLL
      for (int r = 0; r < rows; ++r) {
        lines_[r] = line(r);
        CK_UNROLL
        for (int step = 0; step < (is_held ? steps : 0); ++step) held_[r][step] = read(r, step);
      }
    }

    CK_DEVICE Piece piece(int r, int step) const {
      if constexpr (is_held) return held_[r][step];
      return read(r, step);
    }

   private:
    CK_DEVICE Piece read(int r, int step) const {
      const int first = step * depth + Unit::k_group(lane()) * length;
      const int count = (step + 1) * depth <= width ? length : width - first;
      return Unit::round(lines_[r].template read<length>(first, count));
    }

    Matrix lines_[rows];
    Piece held_[rows][is_held ? steps : 1];
  };

  // Each own line times each line of the tile, as in q k^T.
  template <class Own, class Tile>
  static CK_DEVICE Values products(const Own& own, Tile& tile) {
    constexpr int pack = Own::length / k_per_lane;
    const Place place = {Unit::b_column(lane()), Unit::k_group(lane()) * Own::length};
    typename Unit::FragmentC sums[bands][across] = {};
    CK_UNROLL
    for (int step = 0; step < Own::steps; ++step) {
      Vec<Vec<Element, k_per_lane>, pack> a[rows];
      CK_UNROLL
      for (int r = 0; r < rows; ++r) a[r] = split<pack>(own.piece(r, step));
      CK_UNROLL
      for (int j = 0; j < across; ++j) {
        const Place moved = {j * Unit::columns, step * Own::depth};
        const auto b = split<pack>(tile.template read<Own::length>(place, moved));
        CK_UNROLL
        for (int i = 0; i < pack * bands; ++i) {
          Unit::multiply(fragment(a, i % bands, i / bands), b[i / bands], sums[i % bands][j]);
        }
      }
      limit_lookahead();
    }
    Values values;
    for_each_value([&](int r, int c) {
      values[r][c] = sums[r / lines][c / per_line][r % lines * per_line + c % per_line];
    });
    return values;
  }

  // Adds the tile's lines, each times its column of `weights`, as in p v.
  template <int width, class Tile>
  static CK_DEVICE void add_weighted(const Values& weights, Tile& tile, Sums<width>& sums) {
    constexpr int steps = across * supplied / k_per_lane, span = span_of(width);
    Vec<Vec<Element, k_per_lane>, steps> a[rows];
    CK_UNROLL
    for (int r = 0; r < rows; ++r) a[r] = split<steps>(as_operand(weights[r]));
    CK_UNROLL
    for (int step = 0; step < steps; ++step) {
      CK_UNROLL
      for (int j = 0; j < padded_width(width) / Unit::columns; j += span) {
        const auto b = read_columns<span>(tile, step, j * Unit::columns);
        CK_UNROLL
        for (int i = 0; i < span * bands; ++i) {
          Unit::multiply(fragment(a, i % bands, step), b[i / bands],
                         sums[i % bands][j + i / bands]);
        }
        limit_lookahead();
      }
    }
  }

  template <int width>
  static CK_DEVICE void scale_row(Sums<width>& sums, int r, T factor) {
    CK_UNROLL
    for (int i = 0; i < padded_width(width) / Unit::columns * per_line; ++i) {
      sums[r / lines][i / per_line][r % lines * per_line + i % per_line] *= factor;
    }
  }

  // Rounds the lane's r-th row of `sums`, times `factor`, into line `line` of `matrix`.
  template <int width, class Matrix>
  static CK_DEVICE void store_row(const Sums<width>& sums, int r, T factor, const Matrix& matrix,
                                  int line) {
    // The results of `together` unit tiles take turns along the line.
    constexpr int together = transposes_in_loads ? 1 : span_of(width), length = together * run;
    CK_UNROLL
    for (int j = 0; j < padded_width(width) / Unit::columns; j += together) {
      CK_UNROLL
      for (int i = 0; i < per_line; i += run) {
        Vec<T, length> values;
        CK_UNROLL
        for (int e = 0; e < length; ++e) {
          const int output = r % lines * per_line + i + e / together;
          values[e] = sums[r / lines][j + e % together][output] * factor;
        }
        const int first = j * Unit::columns + together * Unit::c_column(lane(), i);
        const int count = (j + together) * Unit::columns <= width ? length : width - first;
        matrix.write(matrix.index(line, first), convert<typename Matrix::Element>(values), count);
      }
    }
  }

  template <class Body>
  static CK_DEVICE void for_each_value(const Body& body) {
    CK_UNROLL
    for (int i = 0; i < rows * columns; ++i) body(i / columns, i % columns);
  }

  // Replaces each run of N of a row's values by `function(c, run)`, where c is its first.
  template <int N, class Function>
  static CK_DEVICE void map_runs(Row& row, const Function& function) {
    auto runs = split<columns / N>(row);
    CK_UNROLL
    for (int i = 0; i < columns / N; ++i) runs[i] = function(i * N, runs[i]);
    row = join(runs);
  }

 private:
  static constexpr bool transposes_in_loads = Unit::has_ldmatrix && sizeof(Element) == 2;

  // The lanes that share a row, and how far apart they are. Where a unit wants all of k from each,
  // they exchange their columns.
  static constexpr int sharers = Unit::columns / per_line;
  static constexpr int supplied = Unit::k_groups == 1 ? Unit::columns : per_line;
  static CK_DEVICE int apart() { return Unit::c_row(1, 0) == 0 ? 1 : Unit::rows; }

  // RDNA's fragments are large, and its compiler would read so many ahead that it spills.
  static CK_DEVICE void limit_lookahead() {
    if constexpr (is_amd && wave_size == 32) sched_barrier();
  }

  static CK_DEVICE int lane() { return thread_index() % u32{wave_size}; }

  // The unit tiles that one read of `add_weighted` serves.
  static constexpr int span_of(int width) {
    const bool has_fours = padded_width(width) % (4 * Unit::columns) == 0 && sizeof(Element) < 8;
    return has_fours && !transposes_in_loads ? 4 : 2;
  }

  template <class Steps>
  static CK_DEVICE typename Unit::FragmentA fragment(const Steps (&a)[rows], int band, int step) {
    typename Unit::FragmentA fragment;
    CK_UNROLL
    for (int line = 0; line < lines; ++line) fragment[line] = a[band * lines + line][step];
    return fragment;
  }

  // Most AMD chips take four instructions to round to the even bfloat16, which is more than a score
  // costs otherwise. Adding half a last place takes two, and differs only in ties.
  static CK_DEVICE Vec<Element, columns> rounded(const Row& row) {
    if constexpr (is_amd && family != Family::cdna4 && is_same<Element, bf16>) {
      const auto raised = [](f32 x) {
        return bit_cast<u32>(math::fma(bit_cast<f32>(bit_cast<u32>(x) & 0xFF800000), 0x1p-8f, x));
      };
      Vec<bf16, columns> halves;
      CK_UNROLL
      for (int c = 0; c < columns; c += 2) {
        halves.words[c / 2] = pair_up<16>(raised(row[c]), 1, raised(row[c + 1]), 1);
      }
      return halves;
    } else {
      return Unit::round(convert<Element>(row));
    }
  }

  // The values of a row that this lane supplies, in the order of `read_columns`.
  static CK_DEVICE Vec<Element, across * supplied> as_operand(const Row& row) {
    const Vec<Element, columns> own = rounded(row);
    if constexpr (Unit::k_groups > 1) {
      return own;
    } else {
      const auto of_tiles = split<across>(own);
      const int leader = lane() & ~((sharers - 1) * apart());
      Vec<Vec<Element, per_line>, across * sharers> all;
      CK_UNROLL
      for (int i = 0; i < across * sharers; ++i) {
        all[i] = shuffle(of_tiles[i / sharers], leader + i % sharers * apart());
      }
      return join(all);
    }
  }

  // Right operands for `span` unit tiles, from `first` on along the tile's lines. Without a
  // transposing load, a lane reads a short run of each of its lines, and deals it out to them.
  template <int span, class Tile>
  static CK_DEVICE Vec<typename Unit::FragmentB, span> read_columns(Tile& tile, int step,
                                                                    int first) {
    using Fragments = Vec<typename Unit::FragmentB, span>;
    if constexpr (transposes_in_loads) {
      const Place place = {lane() % 16, lane() / 16 * 8};
      return bit_cast<Fragments>(ldmatrix<true>(tile.at(place, {step * 16, first})));
    } else {
      const int line = Unit::k_groups == 1 ? 0 : Unit::c_column(lane(), 0);
      Vec<Element, span> runs[k_per_lane];
      CK_UNROLL
      for (int e = 0; e < k_per_lane; ++e) {
        const int i = step * k_per_lane + e, sharer = i % supplied / per_line * apart();
        const Place moved = {i / supplied * Unit::columns + Unit::c_column(sharer, i % per_line),
                             first};
        runs[e] = tile.template read<span>({line, span * Unit::b_column(lane())}, moved);
      }
      Fragments fragments;
      CK_UNROLL
      for (int j = 0; j < span; ++j) {
        CK_UNROLL
        for (int e = 0; e < k_per_lane; e += sizeof(Element) == 2 ? 2 : 1) {
          if constexpr (sizeof(Element) == 2) {
            fragments[j].words[e / 2] =
                pair_up<16>(runs[e].words[j / 2], j % 2, runs[e + 1].words[j / 2], j % 2);
          } else {
            fragments[j][e] = runs[e][j];
          }
        }
      }
      return fragments;
    }
  }
};

}  // namespace ck
