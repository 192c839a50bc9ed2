// A convolution as a GEMM whose factor A is never stored: its rows are the windows of an image, and
// its columns the channels of each tap. `_plan/gemm/window_members.py` generates the members of
// `Problem` that give these structs.

#pragma once

#include "kernels/rearrange/geometry.h"

namespace ck {

// `none` is a plain GEMM.
enum class Pass { none, forward, image_gradient, weight_gradient };

template <class Problem, class = void>
constexpr Pass pass_of = Pass::none;
template <class Problem>
constexpr Pass pass_of<Problem, decltype(void(Problem::pass))> = Problem::pass;

// Whether K runs over the taps, and not over the windows.
template <class Problem>
constexpr bool sums_taps =
    pass_of<Problem> == Pass::forward || pass_of<Problem> == Pass::image_gradient;

template <class Integer, int spatial_rank>
struct Windows {
  using Int = Integer;
  static constexpr int rank = spatial_rank;

  rearrange::Axis<Int> axes[rank];  // the width is last. `tap_pitch` steps through the kernel
  Divisor<int> tap_columns;         // a tap's channels, which the Hopper kernel rounds up
  int columns;
  int first_tap;  // in the kernel

  // The pixel under a window's first tap, which may lie in the padding.
  struct Corner {
    Int image, at[rank];
  };

  // One channel of a tap: its distance from the corner, and its place in the kernel.
  struct Tap {
    int channel, number;
    Int at[rank];
  };

  CK_DEVICE Corner corner(Int row) const {
    Corner corner;
    CK_UNROLL
    for (int i = rank - 1; i >= 0; --i) {
      corner.at[i] = axes[i].pixel(take_digit(row, axes[i].windows), 0);
    }
    corner.image = row;
    return corner;
  }

  CK_DEVICE Tap tap(int column) const {
    const int channel = take_digit(column, tap_columns);
    const int across = rank == 1 ? column : take_digit(column, taps(rank - 1));
    return tap(column, across, channel);
  }

  // Tap `across` of those that lie in row `row` of a window.
  CK_DEVICE Tap tap(int row, int across, int channel) const {
    Tap tap = {channel, first_tap};
    CK_UNROLL
    for (int i = rank - 1; i >= 0; --i) {
      const int digit = i == rank - 1 ? across : i == 0 ? row : take_digit(row, taps(i));
      tap.number += digit * int(axes[i].tap_pitch);
      tap.at[i] = digit * axes[i].dilation;
    }
    return tap;
  }

  CK_DEVICE Divisor<int> taps(int axis) const {
    return {int(axes[axis].taps.value), axes[axis].taps.reciprocal};
  }
};

// The pixels of an image that lie alike within a stride. The same taps reach all of them, so their
// gradient is a dense convolution of the output's gradient. Phases are the first axis of the batch.
template <class Int, int rank>
struct StridePhase {
  rearrange::Axis<Int> axes[rank];  // the forward's
  Divisor<Int> lengths[rank];       // the pixels of a phase. Its last may lie beyond the image
  Divisor<int> tap_columns;
  int number;

  CK_DEVICE Windows<Int, rank> windows() const {
    Windows<Int, rank> windows = {{}, tap_columns, tap_columns.value, 0};
    for_each_axis([&](int i, const Start& start) {
      const rearrange::Axis<Int>& axis = axes[i];
      // The taps go backwards, so that the windows that they read go forwards.
      const int last = max(start.taps - 1, 0), pitch = axis.tap_step.value * axis.tap_pitch;
      const Int padding = last * axis.window_step.value - start.window;
      windows.axes[i] = {axis.windows,           lengths[i], small_divisor(last + 1), {1},
                         axis.window_step.value, padding};
      windows.axes[i].tap_pitch = -pitch;
      windows.first_tap += start.tap * axis.tap_pitch + last * pitch;
      windows.columns *= start.taps;
    });
    return windows;
  }

  // The pixel of one of this phase's rows, counted over all images, or -1.
  CK_DEVICE i64 stored_row(Int row) const {
    Int pixel = 0, pitch = 1;
    bool exists = true;
    for_each_axis([&](int i, const Start& start) {
      const Int at = start.pixel + take_digit(row, lengths[i]) * axes[i].stride.value;
      exists &= at < axes[i].size.value;
      pixel += at * pitch;
      pitch *= axes[i].size.value;
    });
    return exists ? i64{row} * pitch + pixel : -1;
  }

 private:
  // Along one axis, the first pixel lies under `tap` of `window`, and under `taps` in all.
  struct Start {
    Int pixel, window;
    int tap, taps;
  };

  // The first `tap_step` phases of an axis each begin with that tap. No tap reaches any others.
  template <class Body>
  CK_DEVICE void for_each_axis(const Body& body) const {
    Int rest = number;
    CK_UNROLL
    for (int i = rank - 1; i >= 0; --i) {
      const rearrange::Axis<Int>& axis = axes[i];
      Int gap = take_digit(rest, axis.stride);
      const Int tap = take_digit(gap, axis.tap_step), pixel = axis.pixel(0, tap) + gap;
      const Int window = pixel < 0 ? axis.stride.divide(axis.stride.value - 1 - pixel)
                                   : -axis.stride.divide(pixel);
      const Int taps = axis.tap_step.divide(axis.taps.value - tap + axis.tap_step.value - 1);
      body(i, Start{pixel + window * axis.stride.value, window, int(tap), gap ? 0 : int(taps)});
    }
  }

  // It is exact while a dividend times `value` is under 2^31.
  static CK_DEVICE Divisor<Int> small_divisor(u32 value) {
    return {Int(value), i64{31} << 32 | ceil_div(1u << 31, value)};
  }
};

// Rows of the product of which only the first `kept` in every `pitch` are stored.
struct PaddedRows {
  Divisor<int> pitch;
  int kept;

  CK_DEVICE i64 stored_row(int row) const {
    const int place = take_digit(row, pitch);
    return place < kept ? row * kept + place : -1;
  }
};

}  // namespace ck
