// Cuts the map between an image and its columns into blocks that hold no padding, so that the loops
// over them test nothing.

#pragma once

#include "kernels/rearrange/geometry.h"

namespace ck::rearrange {

template <class Int>
struct Range {
  Int first, end;

  CK_DEVICE Int size() const { return end - first; }

  // The part of this range that lies in `other`. Its size is never negative.
  CK_DEVICE Range operator&(Range other) const {
    const Int start = min(max(first, other.first), end);
    return {start, max(min(end, other.end), start)};
  }
};

// Rows and columns of windows, or of pixels.
template <class Int>
struct Tile {
  Range<Int> y, x;
};

// A dense array that holds a tile of one slice of an image. `elements` count through all of a
// pixel's groups.
template <class Int>
struct Pixels : Tile<Int> {
  Range<Int> elements;

  CK_DEVICE i64 row_pitch() const { return i64(this->x.size()) * elements.size(); }

  CK_DEVICE i64 place(Int y, Int x) const {
    return (y - this->y.first) * row_pitch() + i64(x - this->x.first) * elements.size();
  }
};

// `outer.count` by `inner.count` runs of `length` elements, each contiguous on both sides.
struct Block {
  struct Steps {
    i64 count, in_columns, in_pixels;
  };

  i64 column, place;  // of the first run, in the columns and in the `Pixels`
  Steps outer, inner;
  i64 length;

  // Whether the inner runs are single elements, which adjoin in the columns and lie `step` apart in
  // the pixels.
  CK_DEVICE bool joins(int step) const {
    return length == 1 && inner.in_columns == 1 && inner.in_pixels == step;
  }

  // The block in which those make one run. In the pixels, its elements are still `step` apart.
  CK_DEVICE Block joined() const { return {column, place, {1, 0, 0}, outer, inner.count}; }

  // Calls `body(column, place)` for each run.
  template <class Body>
  CK_DEVICE void for_each_run(Body body) const {
    for (i64 i = 0; i < outer.count; ++i) {
      for (i64 j = 0; j < inner.count; ++j) {
        body(column + i * outer.in_columns + j * inner.in_columns,
             place + i * outer.in_pixels + j * inner.in_pixels);
      }
    }
  }
};

// The windows whose `tap` falls on `pixels`, as if there were no last window.
template <class Int>
CK_DEVICE Range<Int> windows_on(const Axis<Int>& axis, Int tap, Range<Int> pixels) {
  const auto count_before = [&](Int pixel) {
    const Int distance = pixel - axis.pixel(0, tap);
    return distance > 0 ? axis.stride.divide(distance - 1) + 1 : 0;
  };
  return {count_before(pixels.first), count_before(pixels.end)};
}

// The windows that reach any of `pixels`, or reach across them.
template <class Int>
CK_DEVICE Range<Int> windows_over(const Axis<Int>& axis, Range<Int> pixels) {
  const Range<Int> all = {0, axis.windows};
  return all & Range<Int>{windows_on(axis, axis.taps - 1, pixels).first,
                          windows_on(axis, Int(0), pixels).end};
}

// The taps of `window` that fall on `pixels`.
template <class Int>
CK_DEVICE Range<Int> taps_on(const Axis<Int>& axis, Int window, Range<Int> pixels) {
  const auto count_before = [&](Int pixel) {
    const Int distance = max(pixel - axis.pixel(window, 0), Int(0));
    return min(axis.dilation == 1 ? distance : ceil_div(distance, axis.dilation), axis.taps.value);
  };
  return {count_before(pixels.first), count_before(pixels.end)};
}

// With taps first: what one tap of `windows` has in `pixels`.
template <class Int>
CK_DEVICE Block block_of_tap(const Geometry<Int>& geometry, Tile<Int> windows, Int tap_y, Int tap_x,
                             const Pixels<Int>& pixels) {
  const auto &height = geometry.height, &width = geometry.width;
  const Range<Int> down = windows.y & windows_on(height, tap_y, pixels.y);
  const Range<Int> across = windows.x & windows_on(width, tap_x, pixels.x);
  return {i64(tap_y) * height.tap_pitch + i64(tap_x) * width.tap_pitch +
              i64(down.first) * height.window_pitch + i64(across.first) * width.window_pitch,
          pixels.place(height.pixel(down.first, tap_y), width.pixel(across.first, tap_x)),
          {down.size(), height.window_pitch, height.stride * pixels.row_pitch()},
          {across.size(), width.window_pitch, i64(width.stride) * geometry.channels},
          geometry.channels};
}

// With windows first: calls `body` on what the `windows` of one row have in `pixels`.
template <class Int, class Body>
CK_DEVICE void for_each_block(const Geometry<Int>& geometry, Int row, Range<Int> windows,
                              const Pixels<Int>& pixels, Body body) {
  const auto &height = geometry.height, &width = geometry.width;
  const Int channels = geometry.channels, pixel_size = pixels.elements.size();
  const Range<Int> down = taps_on(height, row, pixels.y);

  // A run is several taps where those are neighbours in the image too.
  const bool taps_adjoin = width.dilation == 1 && geometry.groups == 1 && pixel_size == channels;
  const Int taps_per_run = taps_adjoin ? width.taps.value : 1;
  for (Int group = geometry.channels.divide(pixels.elements.first);
       group * channels < pixels.elements.end; ++group) {
    const Range<Int> elements =
        pixels.elements & Range<Int>{group * channels, (group + 1) * channels};
    const i64 column = i64(row) * height.window_pitch + down.first * height.tap_pitch +
                       group * geometry.group_pitch + (elements.first - group * channels);
    for (Int tap = 0; tap < width.taps; tap += taps_per_run) {
      const Range<Int> starting = windows_on(width, tap, pixels.x);
      const Range<Int> whole =
          windows & starting & windows_on(width, tap + taps_per_run - 1, pixels.x);
      const Range<Int> visited = taps_adjoin ? windows : whole;
      // The whole runs make one block, and each run that an edge cuts short makes another.
      for (Int window = visited.first, count; window < visited.end; window += count) {
        const bool is_whole = window >= whole.first && window < whole.end;
        const Range<Int> taps =
            is_whole ? Range<Int>{tap, tap + taps_per_run} : taps_on(width, window, pixels.x);
        count = is_whole ? whole.end - window : 1;
        body(Block{column + i64(window) * width.window_pitch + taps.first * width.tap_pitch,
                   pixels.place(height.pixel(row, down.first), width.pixel(window, taps.first)) +
                       (elements.first - pixels.elements.first),
                   {count, width.window_pitch, i64(width.stride) * pixel_size},
                   {down.size(), height.tap_pitch, height.dilation * pixels.row_pitch()},
                   taps.size() * elements.size()});
      }
    }
  }
}

}  // namespace ck::rearrange
