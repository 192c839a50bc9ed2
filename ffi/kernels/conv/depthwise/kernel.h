// A depthwise convolution, or its image gradient. A thread keeps all taps of its channels in
// registers, and the sums of the lines of outputs that its window is passing.
//
// `_plan/conv/depthwise.py` generates `Problem`.

#pragma once

#include "kernels/conv/depthwise/window.h"
#include "kernels/conv/pixel_store.h"

namespace ck::conv {

template <class Problem>
CK_DEVICE void depthwise(const Problem& problem) {
  using W = Window<Problem>;
  using Values = typename W::Values;
  using Store = PixelStore<Problem, W::run>;
  constexpr Stencil height = Problem::height();

  const auto place = W::place(problem);
  const u32 index = place.part * Problem::teams + place.team;
  if (place.is_idle || index >= problem.tiles) return;
  const Tile tile = Tile::at<Problem>(index);

  LineReader<Problem, typename Problem::A, W::in_step, W::in_line, W::in_width> image(
      problem.a(place.batch), tile.in, place.channel, height.reach(height.tile));
  const auto kernel = problem.b(place.batch);
  Values weights[W::taps];
  CK_UNROLL
  for (int tap = 0; tap < W::taps; ++tap) {
    weights[tap] = W::widen(kernel.template read<W::run>(kernel.index(tap, place.channel)));
  }

  Store store(problem, place.batch, place.channel, W::run);
  // A line's operands are requested a turn ahead, as soon as their registers are free.
  typename Store::Inputs operands[W::step][W::out_line];
  const auto request_operands = [&](int top, int line) {
    CK_UNROLL
    for (int pixel = 0; pixel < W::out_line; ++pixel) {
      const bool exists = W::has_line(tile.out, top + line) && W::has_output(tile.out, pixel);
      operands[line][pixel] = store.read(W::output_row(tile.out, top + line, pixel), exists);
    }
  };
  CK_UNROLL
  for (int line = 0; line < W::step; ++line) request_operands(-W::lag, line);

  Values sums[max(W::lag, 1)][W::out_line] = {};
  CK_NO_UNROLL
  for (int turn = 0; turn < ceil_div(height.tile + W::lag, W::step); ++turn) {
    const int top = turn * W::step - W::lag;
    Values inputs[W::in_step][W::in_line];
    image.take(turn, inputs);

    // A line moves up as it takes its products, which costs no instruction. One that does not exist
    // is skipped, so the first and last turns multiply nothing in vain.
    Values done[W::step][W::out_line];
    CK_UNROLL
    for (int line = 0; line < W::held; ++line) {
      if (line > 0 && line <= W::step) request_operands(top + W::step, line - 1);
      if (!W::has_line(tile.out, top + line)) continue;
      CK_UNROLL
      for (int pixel = 0; pixel < W::out_line; ++pixel) {
        Values sum = line < W::lag ? sums[line][pixel] : Values{};
        W::for_each_tap(line, pixel, [&](int j, int i, int tap) {
          W::add_product(sum, inputs[j][i], weights[tap]);
        });
        (line < W::step ? done[line] : sums[line - W::step])[pixel] = sum;
      }
      if (line >= W::step) continue;
      CK_UNROLL
      for (int pixel = 0; pixel < W::out_line; ++pixel) {
        if (!W::has_output(tile.out, pixel)) continue;
        const i64 row = W::output_row(tile.out, top + line, pixel);
        store.finish(row, done[line][pixel], operands[line][pixel]);
      }
    }
    if constexpr (W::lag == 0) request_operands(top + W::step, W::step - 1);
  }
  store.finish_reductions(index);
}

}  // namespace ck::conv
