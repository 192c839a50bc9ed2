// One step's share of each matrix for a lane: loaded straight into registers, and left as it is
// stored until the matrix unit needs it, so that nothing waits for a load early.
//
// `fetch<whole>(step, rest, stride)` reads the next step and moves on by `stride` values of K.
// Unless the step is `whole`, only `rest` of its values of K exist, and the others read as zero.

#pragma once

#include "arch/widening.h"
#include "kernels/gemm/scaling.h"
#include "kernels/gemm/streaming/order.h"

namespace ck::streaming {

// A lane's columns of `b`. Those past the edge are never stored, so any values will do for them.
template <class Problem>
struct Columns {
  static constexpr int most = Lanes<Problem>::columns;

  CK_DEVICE Columns(const Problem& problem, i64 strip_start) {
    first = strip_start + Lanes<Problem>::slot() * most;
    if (first >= problem.n) first = 0;
    count = Problem::ragged_n ? count_before<most>(first, problem.n) : most;
  }

  i64 first;
  int count;
};

// The matrix `b`, which is read once.
template <class Problem>
class Weights {
  using Lane = Lanes<Problem>;
  using Unit = typename Problem::Unit;
  using Map = typename Factors<Problem>::B;
  using Stored = typename Map::Element;
  using Value = typename Unit::A;

  static constexpr int bits = bits_of<Stored>;
  static constexpr bool k_major = Map::k_major;
  static constexpr int length = k_major ? Lane::run : Lane::columns;  // of one load
  static constexpr int per_word = 32 / bits;

 public:
  using Words = Vec<u32, length / per_word>;

  // Whether the fragments are too small by `Shrunk::factor`. That takes a quarter less work.
  static constexpr bool shrinks = !is_amd && is_small_integer<Stored> &&
                                  is_one_of<Value, f16, bf16> && !Form<Problem>::scales_first;
  using Shrunk = ShrunkIntegers<Value, Stored>;

  struct Step {
    Words loads[Lane::columns * Lane::depth / length];

    // The unit's operand for the lane's values of k from `k` on. Positions must come from
    // `static_for`: unrolling nested loops over them, NVRTC 13.0 took a value from the wrong word.
    template <bool has_small_scales, class Scales>
    CK_DEVICE typename Unit::FragmentA fragment(int column_tile, int k,
                                                const Scales& scales) const {
      typename Unit::FragmentA lines;
      static_for<Unit::a_lines>([&](int i) {
        const int column = column_tile * Unit::a_lines + i;
        if constexpr (shrinks) {
          lines[i] = shrunk_line(column, k, scales);
        } else if constexpr (dequantizes<Problem>) {
          lines[i] = Unit::round(dequantized_line<has_small_scales>(column, k, scales.at(k)));
        } else {
          lines[i] = Unit::round(line<Value>(column, k));
        }
      });
      return lines;
    }

   private:
    static constexpr int count = Unit::k_per_lane;

    static constexpr int position(int column, int k) {
      return k_major ? column * Lane::depth + k : k * Lane::columns + column;
    }

    CK_DEVICE u32 word(int at) const { return loads[at / length][at % length / per_word]; }

    CK_DEVICE StoredPair<Stored> pair(int column, int k) const {
      const int i = position(column, k), j = position(column, k + 1);
      return {word(i), i % per_word, word(j), j % per_word};
    }

    template <class Scales>
    CK_DEVICE Vec<Value, count> shrunk_line(int column, int k, const Scales& scales) const {
      Vec<u32, count / 2> words;
      static_for<count / 2>([&](int i) {
        const auto values = pair(column, k + 2 * i);
        if constexpr (Form<Problem>::has_zero_points) {
          words[i] = scales.at(k).template shrunk_pair<Value>(values, {column, 0});
        } else {
          words[i] = Shrunk::subtract(values);
        }
      });
      return bit_cast<Vec<Value, count>>(words);
    }

    template <bool has_small_scales, class Patch>
    CK_DEVICE Vec<Value, count> dequantized_line(int column, int k, const Patch& patch) const {
      const auto cell = [&](int i) { return Cell{column, (k + i) % Lane::run}; };
      if constexpr (Patch::template works_in_pairs<Value>) {
        Vec<u32, count / 2> words;
        static_for<count / 2>([&](int i) {
          words[i] = patch.template dequantized_pair<Value, has_small_scales>(
              pair(column, k + 2 * i), cell(2 * i), cell(2 * i + 1));
        });
        return bit_cast<Vec<Value, count>>(words);
      } else {
        auto values = line<f32>(column, k);
        static_for<count>([&](int i) { values[i] = patch.dequantized(values[i], cell(i)); });
        return round_dequantized<Problem, Value>(values);
      }
    }

    template <class To>
    CK_DEVICE Vec<To, count> line(int column, int k) const {
      if constexpr (bits <= 8 && !is_fp8<Stored> && widens_in_pairs<To, Stored>) {
        Vec<u32, count / 2> words;
        static_for<count / 2>([&](int i) { words[i] = widen_pair<To>(pair(column, k + 2 * i)); });
        return bit_cast<Vec<To, count>>(words);
      } else if constexpr (bits >= 8 && count >= per_word) {
        Vec<u32, count / per_word> words;
        static_for<count / per_word>(
            [&](int i) { words[i] = word_along_k(column, k + i * per_word); });
        return convert<To>(bit_cast<Vec<Stored, count>>(words));
      } else {
        Vec<To, count> values;
        static_for<count>([&](int i) {
          const int at = position(column, k + i);
          values[i] =
              convert_run<To, per_word>(bit_cast<Run<Stored, per_word>>(word(at)))[at % per_word];
        });
        return values;
      }
    }

    CK_DEVICE u32 word_along_k(int column, int k) const {
      if constexpr (k_major || bits == 32) {
        return word(position(column, k));
      } else if constexpr (bits == 16) {
        return pair(column, k).halves();
      } else {
        return permute_bytes(pair(column, k).halves(), pair(column, k + 2).halves(), 0x6420);
      }
    }
  };

  CK_DEVICE Weights(const Map& b, const Columns<Problem>& columns, u32 k)
      : b_(b.moved(columns.first, is_sorted<Problem> ? 0 : k + Lane::first_k())),
        columns_(columns.count) {}

  template <bool whole>
  CK_DEVICE void fetch(Step& step, int rest, u32 stride) {
    CK_UNROLL
    for (int i = 0; i < int(sizeof(Step) / sizeof(Words)); ++i) {
      const int lane_k = k_major ? i % Lane::runs * Lane::run : i;
      const int step_k = lane_k / Lane::run * Lane::run_stride + lane_k % Lane::run;
      const int left = whole ? length : rest - Lane::first_k() - step_k;
      if constexpr (k_major) {
        const int column = i / Lane::runs;
        step.loads[i] = read(column, step_k, column < columns_ ? left : 0);
      } else {
        step.loads[i] = read(0, step_k, left > 0 ? columns_ : 0);
      }
    }
    b_ = b_.moved(0, stride);
  }

  CK_DEVICE void gather(Step& step, const SortedRows<Problem>& sorted) const {
    static_assert(!k_major);
    static_for<Lane::depth>([&](int k) { step.loads[k] = read(0, sorted.row(k), columns_); });
  }

 private:
  CK_DEVICE Words read(int column, i64 k, int count) const {
    return bit_cast<Words>(b_.template read_once<length>(column, k, count));
  }

  Map b_;
  const int columns_;
};

// The matrix `a`, which every strip reads again from the caches.
template <class Problem>
class Activations {
  using Map = typename Factors<Problem>::A;
  static_assert(Map::k_major, "a lane reads runs of a row");

  using Lane = Lanes<Problem>;
  using Unit = typename Problem::Unit;

 public:
  struct Step {
    Run<typename Map::Element, Lane::run> runs[Lane::row_tiles][Lane::runs];

    CK_DEVICE typename Unit::FragmentB fragment(int row_tile, int k) const {
      const auto run = convert_run<typename Unit::B, Lane::run>(runs[row_tile][k / Lane::run]);
      return Unit::round(
          split<Lane::run / Unit::k_per_lane>(run)[k % Lane::run / Unit::k_per_lane]);
    }
  };

  // Rows past the last repeat it, and are never stored.
  CK_DEVICE Activations(const Map& a, int rows) {
    CK_UNROLL
    for (int tile = 0; tile < Lane::row_tiles; ++tile) {
      rows_[tile] = a.along_line(min(Lane::supplied_row(tile), rows - 1), Lane::first_k());
    }
  }

  template <bool whole>
  CK_DEVICE void fetch(Step& step, int rest, u32 stride) {
    CK_UNROLL
    for (int tile = 0; tile < Lane::row_tiles; ++tile) {
      auto& row = rows_[tile];
      CK_UNROLL
      for (int i = 0; i < Lane::runs; ++i) {
        const int step_k = i * Lane::run_stride;
        const int left = whole ? Lane::run : rest - Lane::first_k() - step_k;
        step.runs[tile][i] = row.template read<Lane::run>(0, step_k, left);
      }
      row = row.moved(0, stride);
    }
  }

 private:
  StridedMap<typename Problem::A, true> rows_[Lane::row_tiles];
};

}  // namespace ck::streaming
