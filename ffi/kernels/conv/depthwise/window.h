// The window that a thread of a depthwise convolution slides down its tile, for a few channels.
//
// A *line* is the tile's pixels at one height. Each turn brings some lines of inputs, which are
// read and converted once, and meets them with every line of outputs that they reach. So the thread
// holds those lines of outputs, of which the first `step` are done after the turn.
//
// A block is `teams` of `lanes` threads. A team has one tile, and its lanes neighbouring channels.

#pragma once

#include "kernels/conv/stencil.h"
#include "kernels/gemm/matrix.h"

namespace ck::conv {

template <class Problem>
struct Window {
  static constexpr int run = Problem::run;  // of channels
  using Values = Vec<typename Problem::Accumulator, run>;

  static constexpr int taps =
      Problem::depth().taps * Problem::height().taps * Problem::width().taps;

  // A line's pixels, along the width and in all.
  static constexpr int in_width = Problem::width().reach(Problem::width().tile);
  static constexpr int in_line = Problem::depth().reach(Problem::depth().tile) * in_width;
  static constexpr int out_width = Problem::width().tile;
  static constexpr int out_line = Problem::depth().tile * out_width;

  // Counts of lines. Those held start `lag` before the first that is new in this turn.
  static constexpr int step = Problem::step, in_step = Problem::height().advance(step);
  static constexpr int lag =
      max(Problem::height().taps - 1 - Problem::height().shift, 0) / Problem::height().down;
  static constexpr int held = lag + step;

  // Where a thread stands. `part` numbers the blocks that have the same channels.
  struct Place {
    u32 batch, part, team;
    int channel;
    bool is_idle;
  };

  static CK_DEVICE Place place(const Problem& problem) {
    constexpr u32 lanes = Problem::lanes, slices = ceil_div(Problem::n, lanes * run);
    u32 block = block_index(), team = thread_index();
    const int channel = (take_digit(block, slices) * lanes + take_digit(team, lanes)) * run;
    const u32 part = take_digit<u32>(block, problem.parts);
    return {block, part, team, channel, channel >= Problem::n || team >= Problem::teams};
  }

  // Of a tile's lines of outputs, whether number `line` is the tile's own and exists.
  static CK_DEVICE bool has_line(const Box& out, int line) {
    return is_within(line, Problem::height().tile) && out.y.contains_any(line);
  }

  static CK_DEVICE bool has_output(const Box& out, int pixel) {
    return out.z.contains(pixel / out_width) && out.x.contains(pixel % out_width);
  }

  static CK_DEVICE i64 output_row(const Box& out, int line, int pixel) {
    return out.row(pixel / out_width, line, pixel % out_width);
  }

  // Calls `body(input line, input pixel, tap)` for all that reaches one of the outputs held.
  template <class Body>
  static CK_DEVICE void for_each_tap(int line, int pixel, const Body& body) {
    constexpr Stencil depth = Problem::depth(), height = Problem::height();
    constexpr Stencil width = Problem::width();
    const int z = pixel / out_width, y = line - lag, x = pixel % out_width;
    CK_UNROLL
    for (int j = 0; j < in_step; ++j) {
      CK_UNROLL
      for (int source = 0; source < in_line; ++source) {
        const int k = source / in_width, i = source % in_width;
        if (!depth.connects(k, z) || !height.connects(j, y) || !width.connects(i, x)) continue;
        const int row = depth.tap(k, z) * height.taps + height.tap(j, y);
        body(j, source, row * width.taps + width.tap(i, x));
      }
    }
  }

  template <class T>
  static CK_DEVICE Values widen(const Vec<T, run>& stored) {
    return convert<typename Problem::Accumulator>(stored);
  }

  static CK_DEVICE void add_product(Values& sums, const Values& a, const Values& b) {
    CK_UNROLL
    for (int c = 0; c < run; ++c) sums[c] = math::fma(a[c], b[c], sums[c]);
  }
};

// Reads `count` lines of a tile for each turn, a turn before they are used.
template <class Problem, class Matrix, int count, int pixels, int width>
class LineReader {
  using W = Window<Problem>;

 public:
  // The lines from `end` on are zeros, as is all that lies outside the image.
  CK_DEVICE LineReader(const Matrix& matrix, const Box& box, int channel, int end)
      : matrix_(matrix), box_(box), channel_(channel), end_(end) {
    request(0);
  }

  CK_DEVICE void take(int turn, typename W::Values (*lines)[pixels]) {
    CK_UNROLL
    for (int i = 0; i < count * pixels; ++i) {
      auto& values = lines[i / pixels][i % pixels];
      values = W::widen(stored_[i / pixels][i % pixels]);
      opaque(values);  // or each line of outputs would convert them again
    }
    request(turn + 1);
  }

 private:
  CK_DEVICE void request(int turn) {
    const i64 first = matrix_.index(box_.row(0, turn * count, 0), channel_);
    CK_UNROLL
    for (int j = 0; j < count; ++j) {
      const int line = turn * count + j;
      const bool has_line = line < end_ && box_.y.contains_any(line);
      CK_UNROLL
      for (int i = 0; i < pixels; ++i) {
        const i64 distance = box_.row(i / width, j, i % width) - box_.row(0, 0, 0);
        const bool exists = has_line && box_.z.contains(i / width) && box_.x.contains(i % width);
        stored_[j][i] = matrix_.template read<W::run>(first + distance * matrix_.row_stride,
                                                      exists ? W::run : 0);
      }
    }
  }

  const Matrix matrix_;
  const Box box_;
  const int channel_, end_;
  Vec<typename Matrix::Element, W::run> stored_[count][pixels];
};

}  // namespace ck::conv
