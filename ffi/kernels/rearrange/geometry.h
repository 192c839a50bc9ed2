// The index maps between an image and its columns, shared by every rearrange kernel.
//
// Every problem has three spatial axes; missing ones have size 1. `Problem::geometry()` is built
// either from literals, and then all of this arithmetic folds, or from the kernel's arguments.

#pragma once

#include "kernels/indexing.h"

namespace ck::rearrange {

// The windows over one pixel along one axis: how many, the last one, and its tap on the pixel.
template <class Int>
struct Cover {
  Int count, window, tap;
};

template <class Int>
struct Axis {
  Divisor<Int> size, windows, taps, stride;
  Int dilation, padding;
  // From one window of a cover to the next, the tap rises and the window falls by these.
  Divisor<Int> tap_step, window_step;
  Int overlap;                  // the largest count of a cover
  Int window_pitch, tap_pitch;  // in the columns

  // May lie in the padding.
  CK_DEVICE constexpr Int pixel(Int window, Int tap) const {
    return window * stride.value + tap * dilation - padding;
  }

  CK_DEVICE constexpr bool contains(Int pixel) const { return is_within(pixel, size.value); }

  CK_DEVICE Cover<Int> cover(Int pixel) const {
    // A missing axis needs no division.
    if (windows.value == 1 && taps.value == 1) return {pixel + padding == 0, 0, 0};
    if (pixel + padding < 0) return {};
    Int window = pixel + padding, tap = take_digit(window, stride);
    if (dilation > 1) {
      // Find the first tap that reaches the pixel's place within a stride.
      const Int phase = tap, candidates = min(tap_step.value, taps.value);
      for (tap = 0; tap < candidates; ++tap) {
        if (tap * dilation - stride.divide(tap * dilation) * stride.value == phase) break;
      }
      if (tap == candidates) return {};
      window -= stride.divide(tap * dilation);
    }
    // Skip the windows that would lie beyond the last.
    const Int skipped = window_step.divide(max(window - windows.value + window_step.value, Int(0)));
    window -= skipped * window_step.value;
    tap += skipped * tap_step.value;
    if (window < 0 || tap >= taps.value) return {};
    return {1 + min(tap_step.divide(taps.value - 1 - tap), window_step.divide(window)), window,
            tap};
  }

  // This axis's share of the offset in the columns, for window `i` of a cover.
  CK_DEVICE Int column_offset(Cover<Int> cover, Int i) const {
    return (cover.window - i * window_step.value) * window_pitch +
           (cover.tap + i * tap_step.value) * tap_pitch;
  }
};

// An image is (depth, height, width, groups, channels). Its columns are (windows, groups, taps,
// channels), or with `taps_first` (taps, windows, channels): there each plane of a channels-first
// array is an image of its own.
template <class Int>
struct Geometry {
  Axis<Int> depth, height, width;
  Divisor<Int> groups, channels;
  Int group_pitch;               // in the columns
  Int image_size, columns_size;  // of one image
  bool taps_first;

  CK_DEVICE bool contains(Int z, Int y, Int x) const {
    return depth.contains(z) && height.contains(y) && width.contains(x);
  }

  CK_DEVICE Int image_offset(Int image, Int z, Int y, Int x, Int group = 0, Int channel = 0) const {
    const Int pixel = (z * height.size.value + y) * width.size.value + x;
    return image * image_size + (pixel * groups.value + group) * channels.value + channel;
  }

  // The number of windows over a pixel.
  CK_DEVICE Int coverage(Int z, Int y, Int x) const {
    return depth.cover(z).count * height.cover(y).count * width.cover(x).count;
  }
};

// The images of one row of the grid. Offsets within them fit `Problem::Int`, whatever the batch.
struct Chunk {
  i64 first, images;
};

template <class Problem>
CK_DEVICE Chunk chunk_at(const Problem& problem, int row) {
  const i64 first = row * problem.chunk_images;
  return {first, min(problem.chunk_images, problem.images - first)};
}

}  // namespace ck::rearrange
