// Rearranges channels-last images whose channels do not fill a vector, such as RGB, with the
// geometry known at compile time.
//
// A *strand* is one channel of one tap across one window, followed down the image. A thread owns
// strands, so it works out an address once and reaches every row at a constant offset from it, and
// neighbouring threads touch neighbouring elements. Shared memory joins the strands of a tile.

#pragma once

#include "kernels/rearrange/staging.h"
#include "kernels/rearrange/values.h"

namespace ck::rearrange {

struct Strand {
  int channel, tap, group, window;  // the window counts from the tile's first

  CK_DEVICE Strand(const Geometry<int>& geometry, int index)
      : channel(take_digit(index, geometry.channels)),
        tap(take_digit(index, geometry.width.taps)),
        group(take_digit(index, geometry.groups)),
        window(index) {}

  CK_DEVICE int column_offset(const Geometry<int>& geometry) const {
    return window * geometry.width.window_pitch + group * geometry.group_pitch +
           tap * geometry.width.tap_pitch + channel;
  }
};

CK_DEVICE constexpr int strands_per_window(const Geometry<int>& geometry) {
  return geometry.groups * geometry.width.taps * geometry.channels;
}

// Calls `body` on this thread's strands of `windows` windows. With `keeps_tap` they differ only in
// the window, which leaves a few threads idle and saves working out each strand anew.
template <class Problem, int windows, class Body>
CK_DEVICE void for_each_strand(Body body) {
  constexpr Geometry<int> geometry = Problem::geometry();
  if constexpr (Problem::keeps_tap) {
    constexpr int at_once = Problem::threads / strands_per_window(geometry);
    Strand strand(geometry, thread_index());
    if (strand.window >= at_once) return;
    CK_UNROLL
    for (int first = 0; first < windows; first += at_once, strand.window += at_once) {
      if (first + at_once <= windows || strand.window < windows) body(strand);
    }
  } else {
    share_out<Problem::threads, windows * strands_per_window(geometry)>(
        [&](int number) { body(Strand(geometry, number)); });
  }
}

// A block makes the columns of `tile_height` by `tile_width` windows, each row of them a segment.
template <class Problem>
CK_DEVICE void narrow_image_to_column(const Problem& problem) {
  using Element = typename Problem::Element;
  constexpr Geometry<int> geometry = Problem::geometry();
  constexpr Axis<int> depth = geometry.depth, height = geometry.height, width = geometry.width;
  constexpr int tile_height = Problem::tile_height, tile_width = Problem::tile_width;
  constexpr int span = height.pixel(tile_height - 1, height.taps - 1) - height.pixel(0, 0) + 1;
  constexpr int capacity = tile_width * width.window_pitch;
  using Row = Segment<Element, capacity, capacity, height.window_pitch>;

  const Chunk chunk = chunk_at(problem, block_index_y());
  int index = block_index();
  const int left = take_digit(index, ceil_div(width.windows.value, tile_width)) * tile_width;
  const int top = take_digit(index, ceil_div(height.windows.value, tile_height)) * tile_height;
  const int window_z = take_digit(index, depth.windows);
  if (index >= chunk.images) return;
  const Element* image = problem.image + (chunk.first + index) * geometry.image_size;
  const i64 corner =
      (chunk.first + index) * geometry.columns_size +
      (window_z * depth.window_pitch + top * height.window_pitch + left * width.window_pitch);
  const auto offset = [&](int row) { return corner + row * height.window_pitch; };
  auto& rows = shared<Row[tile_height]>();

  for_each_strand<Problem, tile_width>([&](Strand strand) {
    const int x = width.pixel(left + strand.window, strand.tap);
    for (int tap_z = 0; tap_z < depth.taps; ++tap_z) {
      const int z = depth.pixel(window_z, tap_z), first_y = height.pixel(top, 0);
      const Element* first =
          image + geometry.image_offset(0, z, first_y, x, strand.group, strand.channel);
      Element pixels[span] = {};
      CK_UNROLL
      for (int i = 0; i < span; ++i) {
        if (!geometry.contains(z, first_y + i, x)) continue;
        const Element value = load(first + geometry.image_offset(0, 0, i, 0));
        pixels[i] = share<Problem>(value, geometry, z, first_y + i, x);
      }
      CK_UNROLL
      for (int row = 0; row < tile_height; ++row) {
        Element* taps =
            rows[row].begin(offset(row)) + strand.column_offset(geometry) + tap_z * depth.tap_pitch;
        CK_UNROLL
        for (int tap = 0; tap < Problem::geometry().height.taps.value; ++tap) {
          store(taps + tap * height.tap_pitch, pixels[row * height.stride + tap * height.dilation]);
        }
      }
    }
  });
  sync_block();

  const int length = min(tile_width, width.windows - left) * width.window_pitch;
  share_out<Problem::threads, tile_height * Row::vectors>([&](int row) {
    const int number = take_digit(row, Row::vectors);
    if (top + row < height.windows) rows[row].write(number, problem.columns, offset(row), length);
  });
}

// For each of an image tile's rows, the sums down the strands of all the windows that touch it.
template <class Problem>
struct StrandSums {
  static constexpr Axis<int> width() { return Problem::geometry().width; }
  // These count from the window at the tile's own first stride.
  static constexpr int first_window =
      -floor_div(width().pixel(0, width().taps - 1), width().stride);
  static constexpr int last_window =
      Problem::tile_width + floor_div(width().padding - 1, width().stride);
  static constexpr int strands =
      (last_window - first_window + 1) * strands_per_window(Problem::geometry());
  static constexpr int height = Problem::tile_height * Problem::geometry().height.stride;

  typename Problem::Sum rows[height][strands];
};

// Sums down the strands straight from global memory, then across them in shared memory. The tile is
// `tile_height` by `tile_width` strides of the image, and reads only the taps that fall on it.
template <class Problem>
CK_DEVICE void narrow_column_to_image(const Problem& problem) {
  using Element = typename Problem::Element;
  using Sum = typename Problem::Sum;
  using Tile = StrandSums<Problem>;
  constexpr Geometry<int> geometry = Problem::geometry();
  constexpr Axis<int> depth = geometry.depth, height = geometry.height, width = geometry.width;
  constexpr int tile_pixels = Problem::tile_width * width.stride;
  constexpr int first_window = -floor_div(height.pixel(0, height.taps - 1), height.stride);
  constexpr int last_window = Problem::tile_height + floor_div(height.padding - 1, height.stride);

  const Chunk chunk = chunk_at(problem, block_index_y());
  int index = block_index();
  const int left = take_digit(index, ceil_div(width.size.value, tile_pixels)) * Problem::tile_width;
  const int top =
      take_digit(index, ceil_div(height.size.value, Tile::height)) * Problem::tile_height;
  const int z = take_digit(index, depth.size);
  if (index >= chunk.images) return;
  const Element* columns = problem.columns + (chunk.first + index) * geometry.columns_size;
  Element* image = problem.image + (chunk.first + index) * geometry.image_size;
  const Cover<int> through = depth.cover(z);
  const int first_x = left + Tile::first_window;
  Tile& tile = shared<Tile>();

  share_out<Problem::threads, Tile::strands>([&](int number) {
    const Strand strand(geometry, number);
    const bool is_needed =
        is_within(first_x + strand.window, width.windows.value) &&
        is_within(width.pixel(Tile::first_window + strand.window, strand.tap), +tile_pixels);
    Sum sums[Tile::height] = {};
    for (int k = 0; k < depth.overlap; ++k) {
      const Element* first =
          columns + (depth.column_offset(through, k) + top * height.window_pitch +
                     first_x * width.window_pitch + strand.column_offset(geometry));
      CK_UNROLL
      for (int window = first_window; window <= last_window; ++window) {
        const bool exists =
            is_needed && k < through.count && is_within(top + window, height.windows.value);
        CK_UNROLL
        for (int tap = 0; tap < Problem::geometry().height.taps.value; ++tap) {
          const int row = height.pixel(window, tap);
          if (!is_within(row, +Tile::height)) continue;
          Element value{};
          if (exists) value = load(first + (window * height.window_pitch + tap * height.tap_pitch));
          sums[row] += convert<Sum>(value);
        }
      }
    }
    CK_UNROLL
    for (int row = 0; row < Tile::height; ++row) store(&tile.rows[row][number], sums[row]);
  });
  sync_block();

  share_out<Problem::threads, tile_pixels * geometry.groups * geometry.channels>([&](int x) {
    const int channel = take_digit(x, geometry.channels), group = take_digit(x, geometry.groups);
    x += left * width.stride;
    if (x >= width.size) return;
    const Cover<int> across = width.cover(x);
    Sum sums[Tile::height] = {};
    for (int i = 0; i < across.count; ++i) {
      const int window = across.window - i * width.window_step - first_x;
      const int tap = across.tap + i * width.tap_step;
      const int strand =
          ((window * geometry.groups + group) * width.taps + tap) * geometry.channels + channel;
      CK_UNROLL
      for (int row = 0; row < Tile::height; ++row) sums[row] += load(&tile.rows[row][strand]);
    }
    CK_UNROLL
    for (int row = 0; row < Tile::height; ++row) {
      const int y = top * height.stride + row;
      if (y >= height.size) break;
      if (Problem::mean) sums[row] = average(sums[row], geometry.coverage(z, y, x));
      store(image + geometry.image_offset(0, z, y, x, group, channel), rounded<Problem>(sums[row]));
    }
  });
}

}  // namespace ck::rearrange
