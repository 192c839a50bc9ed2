// The weight gradient of a depthwise convolution. A thread keeps the sums of all taps of its
// channels in registers, and the lines of the cotangent that its window is passing. A block then
// adds up its teams' sums in order, and stores them as one part of a split product.
//
// `_plan/conv/depthwise.py` generates `Problem`.

#pragma once

#include "kernels/conv/depthwise/window.h"
#include "kernels/gemm/epilogue.h"

namespace ck::conv {

template <class Problem>
CK_DEVICE void add_tile_to_taps(const Problem& problem, i64 batch, int channel, const Tile& tile,
                                typename Window<Problem>::Values (&sums)[Window<Problem>::taps]) {
  using W = Window<Problem>;
  using Values = typename W::Values;
  constexpr Stencil height = Problem::height();

  LineReader<Problem, typename Problem::A, W::in_step, W::in_line, W::in_width> image(
      problem.a(batch), tile.in, channel, height.reach(height.tile));
  LineReader<Problem, typename Problem::B, W::step, W::out_line, W::out_width> cotangent(
      problem.b(batch), tile.out, channel, height.tile);

  Values outputs[W::held][W::out_line] = {};
  CK_NO_UNROLL
  for (int turn = 0; turn < ceil_div(height.tile + W::lag, W::step); ++turn) {
    Values inputs[W::in_step][W::in_line];
    image.take(turn, inputs);
    cotangent.take(turn, outputs + W::lag);

    // An output that does not exist is skipped, since a zero in its place would still let a NaN
    // reach a tap that never lies on it.
    CK_UNROLL
    for (int line = 0; line < W::held; ++line) {
      if (!W::has_line(tile.out, turn * W::step - W::lag + line)) continue;
      CK_UNROLL
      for (int pixel = 0; pixel < W::out_line; ++pixel) {
        if (!W::has_output(tile.out, pixel)) continue;
        W::for_each_tap(line, pixel, [&](int j, int i, int tap) {
          W::add_product(sums[tap], inputs[j][i], outputs[line][pixel]);
        });
        if (line >= W::step) outputs[line - W::step][pixel] = outputs[line][pixel];
      }
    }
  }
}

template <class Problem>
CK_DEVICE void depthwise_weight_gradient(const Problem& problem) {
  using W = Window<Problem>;
  using Values = typename W::Values;
  constexpr int teams = Problem::teams, at_once = Problem::taps_at_once;

  const auto place = W::place(problem);
  Values sums[W::taps] = {};
  if (!place.is_idle) {
    CK_NO_UNROLL
    for (u32 i = place.part * teams + place.team; i < problem.tiles; i += problem.parts * teams) {
      add_tile_to_taps(problem, place.batch, place.channel, Tile::at<Problem>(i), sums);
    }
  }

  auto& shares = shared<Vec<Values[Problem::threads], at_once>>();
  const Epilogue<Problem> parts(problem, place.batch, place.part);
  CK_UNROLL
  for (int first = 0; first < W::taps; first += at_once) {
    const int count = min(at_once, W::taps - first);
    if (first > 0) sync_block();
    CK_UNROLL
    for (int i = 0; i < count; ++i) store(&shares[i][thread_index()], sums[first + i]);
    sync_block();
    CK_NO_UNROLL
    for (int i = place.is_idle ? count : place.team; i < count; i += teams) {
      const Values* own = &shares[i][thread_index() % u32{Problem::lanes}];
      Values total = load(own);
      for (int team = 1; team < teams; ++team) add_to(total, load(own + team * Problem::lanes));
      parts.template write_result<0>(first + i, place.channel, total);
    }
  }
}

}  // namespace ck::conv
